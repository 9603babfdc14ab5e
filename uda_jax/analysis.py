"""The figures with which papers on domain adaptation argue, for any model or features.

`activation_maps`, `a_distance` and `embedding` compute arrays, and the three `plot_` functions draw them. Only
`activation_maps` is a JAX function. The others import scikit-learn or Matplotlib when they are called.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "Embedding",
    "a_distance",
    "activation_maps",
    "embedding",
    "plot_a_distance",
    "plot_activation_maps",
    "plot_embedding",
]

LEAST_ROWS = 4  # This is also the number of folds in the A-distance's cross-validation.
_SOURCE_COLOUR, _TARGET_COLOUR = "#4477aa", "#ee6677"
_MAPS_IN_A_ROW = 8


class Embedding(NamedTuple):
    """The points of two domains in one plane.

    Attributes:
        source: `[source rows, 2]`.
        target: `[target rows, 2]`.
    """

    source: np.ndarray
    target: np.ndarray


def activation_maps(
    logits_fn: Callable[[jax.Array], jax.Array],
    feature_maps: jax.typing.ArrayLike,
    *,
    classes: ArrayLike | None = None,
) -> jax.Array:
    """Returns how much each position of an image speaks for a class: `relu(Σ_k A_k · ∂logit / ∂A_k)`.

    `A_k` is channel `k` of the feature maps. If `logits_fn` begins with average pooling, this equals Grad-CAM. If a
    linear layer follows that, it is the class activation map divided by the number of positions. It works under `jit`.

    Args:
        logits_fn: The part of the model from the feature maps to the logits `[batch, classes]`. It must treat each
            image separately, so run batch norm in evaluation mode.
        feature_maps: `[batch, ..., channels]`, such as `[batch, height, width, channels]` or `[batch, tokens,
            channels]`.
        classes: The class to explain, as one integer or as `[batch]`. By default, it is each image's predicted class.
            The map of a class that does not exist is NaN.

    Returns:
        `[batch, ...]`, in at least float32.

    Example:
        >>> feature_maps = jnp.array([[[4.0, 0.0], [0.0, 2.0]]])  # One image, with two positions and two channels.
        >>> activation_maps(lambda maps: maps.mean(axis=1), feature_maps).tolist()
        [[2.0, 0.0]]

    Reference:
        Zhou et al., "Learning Deep Features for Discriminative Localization", CVPR 2016. Selvaraju et al., "Grad-CAM:
        Visual Explanations from Deep Networks via Gradient-based Localization", ICCV 2017.
    """
    maps = jnp.asarray(feature_maps)
    if maps.ndim < 3 or not jnp.issubdtype(maps.dtype, jnp.floating):
        raise ValueError(
            f"feature_maps is {maps.dtype}{list(maps.shape)}. Give floats [batch, ..., channels], from before pooling."
        )
    logits, pull_back = jax.vjp(logits_fn, maps)
    if logits.ndim != 2 or len(logits) != len(maps):
        raise ValueError(f"logits_fn returned the shape {list(logits.shape)}. It must return [{len(maps)}, classes].")
    chosen = logits.argmax(axis=1) if classes is None else jnp.asarray(classes)
    if chosen.shape not in ((), (len(maps),)) or not jnp.issubdtype(chosen.dtype, jnp.integer):
        raise ValueError(f"classes is {chosen.dtype}{list(chosen.shape)}. Give one integer, or one for each image.")
    marks = jax.nn.one_hot(jnp.broadcast_to(chosen, len(maps)), logits.shape[1], dtype=logits.dtype)
    (gradient,) = pull_back(marks)
    dtype = jnp.promote_types(maps.dtype, jnp.float32)
    found = jax.nn.relu(jnp.sum(gradient.astype(dtype) * maps.astype(dtype), axis=-1))
    return jnp.where(jnp.expand_dims(marks.any(axis=1), range(1, found.ndim)), found, jnp.nan)


def a_distance(source: ArrayLike, target: ArrayLike, *, max_rows: int = 2000, seed: int = 0) -> float:
    """Returns the proxy A-distance `2 (1 − 2ε)`. It is 0 if the domains look alike, and 2 if they never do.

    ε is the cross-validated error of a kernel SVM that tells the domains apart. It gets a random sample with equally
    many rows of each domain. An error above that of guessing gives 0.

    Args:
        source: The source's features `[source rows, width]`, with at least 4 rows.
        target: The target's features `[target rows, width]`, with at least 4 rows.
        max_rows: The largest sample of each domain. The time grows with the square of the sample's size.
        seed: The seed of the samples.

    Example:
        >>> features = np.random.default_rng(0).normal(size=(50, 4))
        >>> a_distance(features, features + 10)
        2.0

    Reference:
        Ben-David et al., "Analysis of Representations for Domain Adaptation", NIPS 2006.
    """
    from sklearn.model_selection import cross_val_score
    from sklearn.svm import SVC

    domains = _checked_features(source, target)
    if (count := min(*map(len, domains), max_rows)) < LEAST_ROWS:
        raise ValueError(
            f"source has {len(domains[0])} rows, target has {len(domains[1])}, and max_rows is {max_rows}. Each must "
            f"be at least {LEAST_ROWS}."
        )
    random = np.random.default_rng(seed)
    features = np.concatenate([rows[random.choice(len(rows), count, replace=False)] for rows in domains])
    accuracy = float(cross_val_score(SVC(), features, np.repeat([0, 1], count), cv=LEAST_ROWS).mean())
    return max(0.0, 2 * (2 * accuracy - 1))


def embedding(
    source: ArrayLike, target: ArrayLike, *, perplexity: float = 30.0, steps: int = 500, seed: int = 0
) -> Embedding:
    """Places the features of both domains in one plane with t-SNE, so that similar rows lie close together.

    Every row gets a point. Several thousand rows take a minute, so give a sample of a large domain.

    Args:
        source: The source's features `[source rows, width]`. It may have no rows.
        target: The target's features `[target rows, width]`. The width must be at least 2, and the domains together
            need at least 4 rows, which are not all equal.
        perplexity: About how many neighbours each point keeps close. It is lowered to a third of the number of rows.
        steps: The number of optimisation steps, at least 250.
        seed: The seed of t-SNE.

    Example:
        >>> features = np.random.default_rng(0).normal(size=(20, 4))
        >>> points = embedding(features[:12], features[12:])
        >>> points.source.shape, points.target.shape
        ((12, 2), (8, 2))

    Reference:
        van der Maaten and Hinton, "Visualizing Data using t-SNE", JMLR 2008.
    """
    from sklearn.manifold import TSNE

    domains = _checked_features(source, target)
    if not can_be_embedded(features := np.concatenate(domains)):
        raise ValueError(
            f"The features have the shape {list(features.shape)} together. Give at least {LEAST_ROWS} rows with a "
            "width of at least 2, which are not all equal."
        )
    points = TSNE(perplexity=min(perplexity, len(features) / 3), max_iter=steps, random_state=seed)
    return Embedding(*np.split(points.fit_transform(features), [len(domains[0])]))


def plot_activation_maps(
    images: ArrayLike, maps: ArrayLike, *, captions: Sequence[str] = (), axes: "Sequence[Axes] | None" = None
) -> "list[Axes]":
    """Draws each map over its image. Each map has its own scale, on which blue is 0 and red is its largest value.

    Args:
        images: `[batch, height, width]` or `[batch, height, width, channels]`, as uint8, or as floats from 0 to 1.
        maps: `[batch, map height, map width]`, as `activation_maps` returns them. They are stretched to fit.
        captions: A text to put under each image.
        axes: Matplotlib's axes, one for each image. By default, they are made in a new figure.

    Returns:
        The axes of each image.

    Example:
        >>> len(plot_activation_maps(np.zeros((2, 8, 8, 3)), np.ones((2, 4, 4)), captions=["cat", "dog"]))
        2
    """
    images, maps = np.asarray(images), np.asarray(maps, np.float32)
    if maps.ndim != 3 or images.ndim not in (3, 4) or not 0 < len(images) == len(maps):
        raise ValueError(
            f"images has the shape {list(images.shape)}, and maps has {list(maps.shape)}. Give a map [height, width] "
            "for each image. Reshape a transformer's tokens to their grid first."
        )
    if axes is None:
        from matplotlib import pyplot

        rows, columns = -(-len(maps) // _MAPS_IN_A_ROW), min(len(maps), _MAPS_IN_A_ROW)
        figure = pyplot.figure(figsize=(1.8 * columns, 2 * rows), layout="constrained")
        axes = [figure.add_subplot(rows, columns, number + 1) for number in range(len(maps))]
    if len(axes) != len(maps) or len(captions) not in (0, len(maps)):
        raise ValueError(f"There are {len(maps)} images. Give as many axes and captions, or leave those out.")
    for number, (own, image, heat) in enumerate(zip(axes, images, maps, strict=True)):
        extent = (0, image.shape[1], 0, image.shape[0])
        own.imshow(image, "gray", extent=extent)
        own.imshow(heat, "turbo", extent=extent, alpha=0.5, vmin=0, vmax=heat.max() or 1, interpolation="bilinear")
        own.set(xticks=[], yticks=[], frame_on=False)
        if len(captions):
            own.set_xlabel(captions[number], fontsize=8, parse_math=False)
    return list(axes)


def plot_a_distance(distances: Mapping[str, float], *, axes: "Axes | None" = None) -> "Axes":
    """Draws a bar for each A-distance, on a scale from 0 to 2.

    Args:
        distances: The A-distance of each model, by the model's name.
        axes: Matplotlib's axes to draw on. By default, they are made in a new figure.

    Example:
        >>> plot_a_distance({"before": 1.8, "after": 0.9}).get_xlabel()
        'A-distance'
    """
    axes = axes or _new_axes()
    bars = axes.barh(range(len(distances)), list(distances.values()), color=_SOURCE_COLOUR)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set_yticks(range(len(distances)), list(distances), parse_math=False)
    axes.set(xlabel="A-distance", xlim=(0, 2.2), xticks=[0, 0.5, 1, 1.5, 2], ylim=(len(distances) - 0.5, -0.5))
    return axes


def plot_embedding(
    points: Embedding,
    *,
    source_labels: ArrayLike | None = None,
    target_labels: ArrayLike | None = None,
    axes: "Axes | None" = None,
) -> "Axes":
    """Draws the source as dots and the target as crosses. The colour shows the domain, or the class if it has labels.

    Args:
        points: What `embedding` returns.
        source_labels: `[source rows]`, as integers. The colours repeat after 20 classes, and -1 is black.
        target_labels: `[target rows]`, in the same form. They may be true or predicted classes.
        axes: Matplotlib's axes to draw on. By default, they are made in a new figure.

    Example:
        >>> axes = plot_embedding(Embedding(np.eye(2), np.ones((1, 2))), source_labels=[0, 1], target_labels=[1])
        >>> [text.get_text() for text in axes.get_legend().get_texts()]
        ['source', 'target']
    """
    import matplotlib

    axes, palette = axes or _new_axes(), matplotlib.colormaps["tab20"](np.r_[0:20:2, 1:20:2])
    for name, rows, labels, colour, marker in (
        ("source", points.source, source_labels, _SOURCE_COLOUR, "o"),
        ("target", points.target, target_labels, _TARGET_COLOUR, "x"),
    ):
        if not len(rows):
            continue
        colours = np.array([matplotlib.colors.to_rgba(colour)])
        if labels is not None:
            if (classes := np.asarray(labels)).shape != (len(rows),) or classes.dtype.kind not in "iu":
                raise ValueError(f"{name}_labels is {classes.dtype}{list(classes.shape)}. Give {len(rows)} integers.")
            colours = np.where(classes[:, None] < 0, (0, 0, 0, 1), palette[classes % len(palette)])
        opacity, line = (0.5, 0) if name == "source" else (0.9, 0.7)
        across, up = np.transpose(rows)
        axes.scatter(across, up, s=12, color=colours, marker=marker, alpha=opacity, lw=line, label=name)
    axes.set(xticks=[], yticks=[])
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, markerscale=1.5)
    return axes


def can_be_embedded(features: np.ndarray) -> bool:
    """Whether t-SNE has enough to work with in the rows of both domains."""
    return len(features) >= LEAST_ROWS and features.shape[1] >= 2 and bool(np.ptp(features, axis=0).any())


def _checked_features(source: ArrayLike, target: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    first, second = np.asarray(source, np.float32), np.asarray(target, np.float32)
    if not (first.ndim == second.ndim == 2 and first.shape[1] == second.shape[1]):
        raise ValueError(
            f"source has the shape {list(first.shape)}, and target has {list(second.shape)}. Give both as [rows, "
            "width], with the same width."
        )
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        raise ValueError("The features contain NaN or infinity. Leave out those rows.")
    return first, second


def _new_axes() -> "Axes":
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]
