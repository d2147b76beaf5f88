"""What is built on solving one game: tuning, design, calibration, the density and play."""
