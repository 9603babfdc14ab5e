"""Scores, warnings, predictions, exports and reports. This is the only package that reads target labels.

Its modules are private. The public names are those in `uda_jax.__all__`.
"""
