"""A training run under the stock Trainer."""
