"""The published datasets: where each one comes from, and how to find its images and labels.

Nothing here imports tfds when it is loaded, because that is slow and a run whose pixels are cached does not need it.
The tfds builders in `uda_jax.datasets` get their examples from these modules, and a run reads those builders.
"""
