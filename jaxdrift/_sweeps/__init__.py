"""Sweeps over the product of axes."""
