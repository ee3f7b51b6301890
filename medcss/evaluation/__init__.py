"""Metrics, and validation on held-out patients."""
