"""Tokenizers, and tokenizing that keeps text as text."""
