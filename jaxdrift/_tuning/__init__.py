"""Refining a solver until it meets a tolerance."""
