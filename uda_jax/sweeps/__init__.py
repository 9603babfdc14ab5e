"""`uda-jax sweep` trains many runs and writes tables of their results. Nothing in this package is public."""
