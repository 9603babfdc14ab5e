"""Private. What follows training: the calibration of the model, and the run's result."""
