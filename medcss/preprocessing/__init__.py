"""A cohort's fingerprint, the plan that follows from it, and resampling and normalisation by that plan."""
