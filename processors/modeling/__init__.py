"""The decision model and its support for backbones."""
