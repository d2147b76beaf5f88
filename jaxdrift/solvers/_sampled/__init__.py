"""Games in any dimension, by simulation."""
