"""The problem that a game is lowered into, and all that the schemes which solve it share."""
