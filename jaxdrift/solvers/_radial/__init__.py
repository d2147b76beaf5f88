"""Games that depend on the distance from the origin alone, in any dimension."""
