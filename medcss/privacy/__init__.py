"""What may be stored, bundles, keys, noise and the audit. Never imports torch."""
