"""What is done with solved games: design, calibration, tuning and play."""
