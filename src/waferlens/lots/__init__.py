"""KLARF class assignment and wafer statistics."""
