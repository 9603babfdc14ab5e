"""`uda-jax sweep`: many runs, and their tables. Nothing here is public."""
