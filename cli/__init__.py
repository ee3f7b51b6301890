"""Arguments in, Rich out. All logic lives in the Python API."""
