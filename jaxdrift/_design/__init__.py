"""Searching among games: for the best, or for the one with a given value."""
