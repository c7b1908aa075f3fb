"""Scoring and calibrating a model, and reporting on it."""
