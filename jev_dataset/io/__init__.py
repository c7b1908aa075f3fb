"""From files to records and back, in every dialect."""
