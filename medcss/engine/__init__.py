"""The one training loop, inference and metrics."""
