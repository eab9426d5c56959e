"""Backbones and layers that several tasks share."""
