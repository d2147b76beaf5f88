"""What is printed: modules and progress."""
