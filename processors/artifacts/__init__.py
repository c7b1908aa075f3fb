"""What a model's folder holds beside its weights, its policy among it. None of this needs torch."""
