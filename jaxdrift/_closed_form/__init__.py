"""Potentials that have a formula."""
