"""The paths on which the rule of who sees whom reaches a backbone."""
