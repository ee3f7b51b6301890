"""Files to volumes and back, and the layouts of data sets. Never imports torch."""
