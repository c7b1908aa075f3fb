"""Opens whatever was given as a model, and answers files or transformers' pipeline with it."""
