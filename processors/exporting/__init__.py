"""Export to ONNX: the graph, its tokenizer file, and the job that checks and writes them."""
