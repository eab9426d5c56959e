"""The public functions of WaferLens, one module per command."""
