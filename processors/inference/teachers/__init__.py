"""A teacher gives records' probabilities: a model in this process, or a System One server."""
