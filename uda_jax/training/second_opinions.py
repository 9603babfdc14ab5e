"""What classifiers that needed no training say of a run's target: the `harm` warning, and the zero-shot accuracy."""

import dataclasses

import numpy as np

from uda_jax.evaluation.harm import harm_warnings
from uda_jax.evaluation.scores import accuracy
from uda_jax.models.backbones import NO_WEIGHTS
from uda_jax.progress import progress_bar
from uda_jax.training.config import Settings
from uda_jax.training.features import feature_extractor
from uda_jax.training.inputs import Examples, Inputs

# The most images of each domain that the `harm` warning uses, if their features are cached and if they are not.
_CACHED, _TO_EXTRACT = 10_000, 1000
_ROWS_AT_ONCE = 4096


def harm_of(
    settings: Settings, inputs: Inputs, examples: Examples, target_indices: np.ndarray, predicted: np.ndarray
) -> list[dict[str, str]]:
    """Returns the `harm` warning, or nothing. `predicted` is for the target's images at `target_indices`.

    The evidence needs source images, and features that were not learned in this run.
    """
    model = settings.model
    from_scratch = not model.freeze_backbone and model.weights == NO_WEIGHTS and not settings.train.start_from
    if from_scratch or not len(examples.source):
        return []
    # Images are ordered by their hashes, so the first ones are a random sample.
    first = slice(_CACHED if model.freeze_backbone else _TO_EXTRACT)
    source = examples.source.selection(np.arange(len(examples.source))[first])
    target = examples.target.selection(target_indices[first])
    if model.freeze_backbone:
        features = source[:], target[:]
    else:
        # The starting weights have low-rank layers only if an earlier run trained them.
        start = model if inputs.warm_start and inputs.warm_start.backbone else dataclasses.replace(model, lora_rank=0)
        extract = feature_extractor(inputs.backbone, start, settings)
        with progress_bar("Checking for harm", len(source) + len(target), "image", delay=2) as bar:
            features = extract(source, bar.update), extract(target, bar.update)
    return harm_warnings(
        features[0], examples.source_labels[first], features[1], predicted[first], examples.num_classes
    )


def zero_shot_accuracy(examples: Examples, labels: np.ndarray) -> float | None:
    """The accuracy that `method=zero_shot` would have on the scored images, or None without a text tower or labels."""
    if examples.class_texts is None:
        return None
    rows = examples.target if examples.test is None else examples.test
    chunks = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
    return accuracy(np.concatenate([np.argmax(chunk @ examples.class_texts.T, axis=1) for chunk in chunks]), labels)
