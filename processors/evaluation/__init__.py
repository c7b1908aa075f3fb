"""Scores and calibrates a model, and looks after it in use."""
