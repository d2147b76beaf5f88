"""The games, and the dotted paths that name their parameters."""
