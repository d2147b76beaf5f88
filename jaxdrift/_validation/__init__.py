"""Converting input, checking it, and failing one game of a batch."""
