"""Benchmarks of WaferLens and its peers. `python -m benchmarks` lists the groups; docs/benchmarks.md has results."""
