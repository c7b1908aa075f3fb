"""Edits records as plain data, and builds one corpus from many sources."""
