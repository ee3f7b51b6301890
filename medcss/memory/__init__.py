"""What a step remembers in place of its scans: sums that merge. Never imports torch."""
