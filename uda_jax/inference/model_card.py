"""An export's `MODEL_CARD.md`. An export is handed to others, so the card names no file or folder of the user's."""

import re

import jax
import jinja2

import uda_jax
from uda_jax.data.settings import FEATURES, DataSettings
from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.evaluation.summary import lines_of
from uda_jax.inference.model_file import StoredModel
from uda_jax.models.architectures import NO_WEIGHTS
from uda_jax.models.backbones import (
    ModelSettings,
    architecture_of,
    is_repository,
    pinned_weights,
    settings_of_parts,
    spelt_out,
)
from uda_jax.models.origins import is_from_hub


def model_card(run: FinishedRun, stored: StoredModel, threshold: str, *, onnx: bool) -> str:
    data = stored.section(DataSettings, "data")
    targets = {f"Target {number}": target for number, target in enumerate(run.result.get("targets", {}).values(), 1)}
    result = run.result | {"targets": targets}
    results = lines_of(result)
    if stored.step != result["selection"]["step"]:
        results = [f"This model is from the last step, {stored.step}. The run selected an earlier checkpoint."]
        results += [f"Target accuracy: {result['accuracy']['last']:.1%}"] if result["accuracy"] else []
    templates = jinja2.Environment(loader=jinja2.PackageLoader("uda_jax.inference", ""), trim_blocks=True)
    templates.filters["code"] = _as_code
    return templates.get_template("model_card.md.jinja").render(
        model=stored,
        data=data,
        result=result,
        results=results,
        is_benchmark=data.dataset not in ("custom", FEATURES),
        weights=map(_weights, settings_of_parts(stored.section(ModelSettings, "model"))),
        threshold=threshold,
        onnx=onnx,
        version=uda_jax.__version__,
        jax_version=jax.__version__,
    )


def _weights(model: ModelSettings) -> str:
    if is_from_hub(model):
        return _as_code(pinned_weights(model))
    is_named = not is_repository(model.backbone)
    public = (architecture_of(model).weights, spelt_out("paper", model.backbone)) if is_named else ()
    return _as_code(model.weights) if model.weights in (NO_WEIGHTS, *public) else "its author's own file"


def _as_code(text: str) -> str:
    """Formats a name that the user chose as inline code, so that it is not interpreted as Markdown."""
    return "`" + re.sub(r"[`\s]", " ", text) + "`"
