"""The values of a batch's `roles`, which say what each token belongs to, since no marker does."""

# A question's last slot holds DECIDE plus its type.
PADDING, STATE, INSTRUCTIONS, OPTION, EMPTY, DECIDE = range(6)
PASSAGE = -1  # of a state, after its first
