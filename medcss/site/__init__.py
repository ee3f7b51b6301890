"""A hospital's workflow and its store."""
