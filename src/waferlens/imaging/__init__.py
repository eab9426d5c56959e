"""Image and box algorithms. This package does not import torch."""
