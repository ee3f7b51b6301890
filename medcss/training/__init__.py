"""The training loop, patch sampling, augmentation, and the pass that sums a step's statistics."""
