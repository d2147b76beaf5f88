"""Kinks, small matrices and quadrature, with derivatives that stay finite."""
