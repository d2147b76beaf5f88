"""Holding each native kernel to the loop in JAX that defines it."""
