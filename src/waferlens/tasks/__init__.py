"""Networks, losses, decoding and metrics, one package a task."""
