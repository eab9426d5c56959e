"""The training loop, data loading, augmentation and export that all tasks share."""
