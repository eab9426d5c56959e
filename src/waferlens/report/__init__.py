"""HTML reports and plots, rendered from plain values."""
