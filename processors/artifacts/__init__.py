"""What a model's folder holds beside its weights, and how each file is read and written."""
