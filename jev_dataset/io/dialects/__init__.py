"""Other tools' ways of writing a record, each recognised by its fields and converted by key."""

DIALECTS = ("jev", "kev", "gold", "expected", "answers", "rows")
