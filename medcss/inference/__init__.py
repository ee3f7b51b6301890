"""From a scan to masks: slice-wise prediction, the ensemble, and post-processing."""
