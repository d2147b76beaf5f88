"""Many classes and many experts, with one state for each sorted list of scores."""
