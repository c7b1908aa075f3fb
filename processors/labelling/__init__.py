"""Writes a teacher's probabilities into records. A teacher is a model in this process, or a System One server."""
