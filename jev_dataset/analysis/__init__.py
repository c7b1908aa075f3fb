"""Validating, counting and splitting records."""
