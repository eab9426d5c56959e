"""The run directory, its writers, resume and executors."""
