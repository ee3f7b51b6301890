"""The ways in which data sets lay out their files."""
