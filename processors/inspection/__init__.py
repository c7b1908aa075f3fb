"""Shows what a record, a data set or a backbone looks like to a model."""
