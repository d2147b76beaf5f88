"""The exact recursion: its window of the lattice, its solver, its field and its density."""
