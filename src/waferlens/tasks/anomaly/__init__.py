"""Anomaly detection: find regions that differ from a training set of good images."""
