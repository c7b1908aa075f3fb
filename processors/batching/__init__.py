"""From encoded rows to the arrays of a batch."""
