"""What the methods share in which a language model's own head answers. It is no method of its own."""
