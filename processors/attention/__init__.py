"""One rule for who sees whom, and the ways to run it."""
