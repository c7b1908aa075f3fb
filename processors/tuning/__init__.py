"""Ways to train a model other than in full: LoRA, and fitting a head alone."""
