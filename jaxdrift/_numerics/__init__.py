"""Numerical helpers that know nothing of drifting games."""
