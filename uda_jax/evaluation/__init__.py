"""Private. Predictions for whole domains, and their scores. Target labels are read here and nowhere else."""
