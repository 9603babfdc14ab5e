"""SCDA's complete objective."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.divergence import prediction_distribution_discrepancy
from uda_jax.losses.information import mutual_information
from uda_jax.losses.objective import Term, checked_progress, source_cross_entropy, total
from uda_jax.losses.reversal import reverse_gradient
from uda_jax.losses.sampling import NUM_PAIRS


def scda_loss(
    head: Callable[[jax.Array], jax.Array],
    source_features: jax.Array,
    source_labels: ArrayLike,
    target_features: jax.Array,
    progress: ArrayLike,
    *,
    temperature: ArrayLike = 10.0,
    threshold: ArrayLike = 0.8,
    pdd_weight: ArrayLike = 1.0,
    mi_weight: ArrayLike = 0.1,
    reversal_ramp: ArrayLike = 10.0,
    prior: ArrayLike | None = None,
    target_head: Callable[[jax.Array], jax.Array] | None = None,
    logits: tuple[jax.Array, jax.Array] | None = None,
    key: jax.Array | None = None,
    num_pairs: int = NUM_PAIRS,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, dict[str, Term]]:
    """SCDA's whole loss (Eq. 4), to minimise with respect to all parameters.

        L = cross-entropy − pdd_weight · progress · (PDD_intra + PDD_inter) − mi_weight · MI

    The head maximises PDD. The gradient is reversed below the head, so the features minimise it.

    Args:
        head: Maps features to logits, `[..., classes]`. It may change the leading shape, for example by pooling or
            upsampling. It also gets the padding, which must therefore be finite.
        source_features: The input of `head` for the source batch.
        source_labels: `[...]`, with the leading shape of the logits. A label that is no class, such as 255, is ignored.
        target_features: The input of `head` for the target batch.
        progress: The share of the training steps that are done, from 0 to 1.
        temperature: PDD's `T`, above 0.
        threshold: The probability from which PDD counts a target row as confident.
        pdd_weight: `α₀`. If it is the Python number 0, PDD is not computed.
        mi_weight: `β`. If it is the Python number 0, MI is not computed.
        reversal_ramp: The reversed gradient is multiplied by `tanh(reversal_ramp · progress)`, as in the authors' code.
            0 gives the paper's plain reversal.
        prior: `[classes]`, the class frequencies that MI expects in the target. By default they are equal.
        target_head: The target's head, if it differs from the source's.
        logits: The source's and the target's logits for the cross-entropy and MI, if you have them already or they
            use dropout. By default the heads compute them.
        key: A random key, to estimate PDD from a sample of pairs. Use it for maps.
        num_pairs: The size of that sample.
        source_mask: `[...]`, true for the real rows of the source's logits.
        target_mask: `[...]`, true for the real rows of the target's logits.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        `(loss, terms)`, for `jax.grad` with `has_aux=True`. The terms are `cross_entropy`, `pdd_intra`, `pdd_inter` and
        `mutual_information`. Each has a `value` and a `weight`, and the loss is the sum of their products.

    Example:
        >>> features = jnp.array([[99.0, 0.0], [0.0, 99.0]])
        >>> loss, terms = scda_loss(lambda rows: rows, features, jnp.array([0, 1]), features, progress=0.5)
        >>> round(float(loss), 4), round(float(terms["mutual_information"].value), 4)
        (-0.0693, 0.6931)

    Reference:
        Li et al., "Semantic Concentration for Domain Adaptation", ICCV 2021.
    """
    progress = checked_progress(progress)
    target_head = head if target_head is None else target_head
    source_logits, target_logits = (head(source_features), target_head(target_features)) if logits is None else logits
    terms = {"cross_entropy": Term(source_cross_entropy(source_logits, source_labels, source_mask, axis_name))}
    if not _is_off(pdd_weight):
        scale = jnp.where(reversal_ramp == 0, 1, jnp.tanh(progress * reversal_ramp))
        intra, inter = prediction_distribution_discrepancy(
            head(reverse_gradient(source_features, scale)),
            source_labels,
            target_head(reverse_gradient(target_features, scale)),
            temperature=temperature,
            threshold=threshold,
            key=key,
            num_pairs=num_pairs,
            source_mask=source_mask,
            target_mask=target_mask,
            axis_name=axis_name,
        )
        weight = -progress * pdd_weight
        terms |= {"pdd_intra": Term(intra, weight), "pdd_inter": Term(inter, weight)}
    if not _is_off(mi_weight):
        information = mutual_information(target_logits, prior=prior, mask=target_mask, axis_name=axis_name)
        terms["mutual_information"] = Term(information, -jnp.asarray(mi_weight))
    return total(terms), terms


def _is_off(weight: ArrayLike) -> bool:
    return isinstance(weight, int | float) and weight == 0
