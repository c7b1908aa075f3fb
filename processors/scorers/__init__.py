"""A scorer turns records into logits at prediction time."""
