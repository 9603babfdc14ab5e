"""What you need to write a method of your own. docs/own-methods.md has examples."""

from uda_jax.methods.base import Classifier, DomainOutputs, Outputs, Phase, Record, Regulariser, Stage, Term, View
from uda_jax.methods.recipe import Recipe
from uda_jax.methods.registry import register  # This comes last, because a shipped method may import the names above.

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
