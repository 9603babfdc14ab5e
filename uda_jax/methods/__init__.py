"""For writing a method of your own. docs/own-methods.md has examples."""

from uda_jax.methods._classifier import Classifier
from uda_jax.methods._interface import Record, Regulariser, Term
from uda_jax.methods._own import register
from uda_jax.methods._recipe import Recipe

__all__ = ["Classifier", "Recipe", "Record", "Regulariser", "Term", "register"]
