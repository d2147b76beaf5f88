"""Arrays, checks, users' functions and numerical methods. Nothing here knows of games."""
