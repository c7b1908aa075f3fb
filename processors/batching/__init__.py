"""From encoded sequences to the tensors of a batch."""
