"""Evaluation metrics and threshold selection. This package does not import torch."""
