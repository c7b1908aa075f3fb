"""Jobs on a whole data set: validating, counting, splitting, editing and mixing it."""
