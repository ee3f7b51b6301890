"""The plan that is derived from a cohort, and the batches that follow from it."""
