"""PDE (12) on grids: the three schemes, their field and their density."""
