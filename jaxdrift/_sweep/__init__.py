"""Sweeps over the product of axes, and the stored formats with their migrations."""
