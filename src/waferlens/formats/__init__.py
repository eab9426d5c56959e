"""Readers and writers for image, label, KLARF and result files."""
