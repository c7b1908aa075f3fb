"""What the processors are built from."""
