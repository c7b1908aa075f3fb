"""What a sequence is made of: markers, rendered text, positions, and who sees whom."""
