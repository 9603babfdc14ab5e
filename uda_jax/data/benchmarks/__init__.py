"""The published datasets: where each comes from, how its copies are laid out, and its tfds builder."""
