"""What the collator and packing are built from."""
