"""Answers from a model: `Predictor`, teachers, and transformers' pipeline."""
