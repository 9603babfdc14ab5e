"""For writing a method of your own. docs/own-methods.md has examples."""

from uda_jax.methods.base import Classifier, Record, Regulariser, Term
from uda_jax.methods.own import register
from uda_jax.methods.recipe import Recipe

__all__ = ["Classifier", "Recipe", "Record", "Regulariser", "Term", "register"]
