"""Chooses the processor for a backbone, and encodes data into folders."""
