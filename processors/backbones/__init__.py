"""What can be known of a backbone without its weights."""
