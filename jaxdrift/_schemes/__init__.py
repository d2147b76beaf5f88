"""What every scheme shares: its interface, the time loop, and how far the sheep reach."""
