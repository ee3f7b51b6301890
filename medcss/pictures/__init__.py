"""Pictures of scans and masks. Never imports torch."""
