"""Playing a game with real sheep."""
