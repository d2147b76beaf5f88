"""Plain versioned data, and the files that hold it."""
