"""The `segment` task: outline defects with per-pixel masks."""
