"""Showing results, so that users' text stays text."""
