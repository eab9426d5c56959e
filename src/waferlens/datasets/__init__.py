"""Labelled datasets: layout readers, splits and duplicate detection."""
