"""A site's files and their schema. Never imports torch."""
