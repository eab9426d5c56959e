"""Synthetic SEM images with known defects."""
