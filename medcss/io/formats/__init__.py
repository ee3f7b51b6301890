"""Volume files: one module for each format."""
