"""Looks after a model in use: drift, new names, and labels to review."""
