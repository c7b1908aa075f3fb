"""From logits to answers, and whether each needs review. It needs NumPy, and never torch."""
