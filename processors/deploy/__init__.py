"""Takes a model to where it is used: `export` and `serve`."""
