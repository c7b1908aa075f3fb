"""What a record is, and its Arrow form."""
