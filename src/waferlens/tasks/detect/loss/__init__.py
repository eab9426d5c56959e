"""Training targets and losses of the detectors."""
