"""Grids, lattices, stencils, interpolation and formulas: the parts that solvers are made of."""
