"""What you need to write a method of your own. docs/own-methods.md has examples."""

from uda_jax.methods.base import Classifier, DomainOutputs, Outputs, Phase, Record, Regulariser, Stage, Term, View
from uda_jax.methods.own import register
from uda_jax.methods.recipe import Recipe

__all__ = [
    "Classifier",
    "DomainOutputs",
    "Outputs",
    "Phase",
    "Recipe",
    "Record",
    "Regulariser",
    "Stage",
    "Term",
    "View",
    "register",
]
