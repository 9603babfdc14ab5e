"""The last step of a prediction, which turns logits into calibrated probabilities, and may reject the image."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from uda_jax.evaluation.calibration import Calibration
from uda_jax.evaluation.rejection import Rejector


class Head(NamedTuple):
    """Its features are those of a frozen backbone, or else the input of the model's classification layer."""

    calibration: Calibration
    rejector: Rejector | None

    def probabilities(self, features: Any, logits: Any) -> Any:
        """With a rejector, there is one more column, for `unknown`. It takes the arrays of NumPy and of JAX."""
        known = self.calibration.probabilities(features, logits)
        if self.rejector is None:
            return known
        unknown = self.rejector.probability(features)[:, None]
        return known.__array_namespace__().concat([(1 - unknown) * known, unknown], axis=1)

    def as_arrays(self) -> dict[str, dict[str, Any]]:
        return {name: part._asdict() for name, part in self._asdict().items() if part is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Head":
        return cls(
            Calibration(**arrays["calibration"]), Rejector(**arrays["rejector"]) if "rejector" in arrays else None
        )
