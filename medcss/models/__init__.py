"""The public encoder and DeepLabv3+."""
