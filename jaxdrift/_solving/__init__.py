"""`solve`, `value` and the `Solution`."""
