"""In each adversarial method, who lowers a term and who raises it."""

import math

import jax
import numpy as np
import pytest
from flax import traverse_util

from tests.methods.support import Bench
from uda_jax import losses

pytestmark = pytest.mark.usefixtures("full_precision")

LOWERS, RAISES, LEAVES = -1, 1, 0


def reversal(term, critic="discriminator", encoder="bottleneck"):
    return [(0, term, critic, term, LOWERS), (0, term, encoder, term, RAISES)]


# For each move: the phase, the term whose gradient is followed, the layers that follow it, the term that is watched,
# and what happens to that.
GAMES = {
    "scda": [(0, "pdd_intra", "classifier", "pdd_intra", RAISES), (0, "pdd_intra", "bottleneck", "pdd_intra", LOWERS)],
    "mdd+scda": [(0, "pdd_intra", "main", "pdd_intra", RAISES), (0, "pdd_intra", "auxiliary", "pdd_intra", LEAVES)],
    "dcan+scda": [
        (0, "pdd_inter", "correct_logits", "pdd_inter", RAISES),
        (0, "pdd_inter", "correct_features", "pdd_inter", LOWERS),
    ],
    "dcan": [
        (0, "distortion", "correct_features", "distortion", LOWERS),
        (0, "distortion", "bottleneck", "distortion", LEAVES),
        (0, "distortion", "classifier", "distortion", LEAVES),
    ],
    "dann": reversal("domain"),
    "mstn": reversal("domain"),
    "pfan": reversal("domain"),
    "cdan": reversal("domain"),
    "mada": reversal("domain", "discriminators"),
    "gvb": [*reversal("domain"), (0, "head_bridge", "bridge", "head_bridge", LOWERS)],
    "cat": reversal("domain"),
    "tada": [*reversal("domain"), *reversal("local_domain", "local", "backbone")],
    "mdd": [*reversal("disparity", "auxiliary"), (0, "disparity", "main", "disparity", LEAVES)],
    "adda": [
        (0, "domain", "discriminator", "domain", LOWERS),
        (0, "confusion", "bottleneck", "domain", RAISES),
        (0, "domain", "bottleneck", "domain", LEAVES),
        (0, "confusion", "discriminator", "domain", LEAVES),
    ],
    "mcd": [
        (1, "heads_discrepancy", "heads", "heads_discrepancy", RAISES),
        (1, "heads_discrepancy", "bottleneck", "heads_discrepancy", LEAVES),
        (2, "discrepancy", "bottleneck", "discrepancy", LOWERS),
        (2, "discrepancy", "heads", "discrepancy", LEAVES),
    ],
    "etd": [
        (0, "potentials", "potentials", "potentials", RAISES),
        (0, "potentials", "bottleneck", "potentials", LEAVES),
        (1, "transport", "bottleneck", "transport", LOWERS),
        (1, "transport", "attention", "transport", LOWERS),
        (1, "transport", "potentials", "transport", LEAVES),
    ],
    "symnets": [
        (0, "domain", "both_heads", "domain", LOWERS),
        (0, "domain", "bottleneck", "domain", LEAVES),
        (0, "domain_confusion", "bottleneck", "domain_confusion", LOWERS),
        (0, "domain_confusion", "both_heads", "domain_confusion", LEAVES),
    ],
}


@pytest.mark.full
@pytest.mark.parametrize("method", GAMES)
def test_each_player_moves_the_term_its_own_way(method, monkeypatch):
    # A weighted mean is not differentiated through its divisor, so its value need not follow its gradient.
    monkeypatch.setattr(losses, "certainty", lambda logits: np.ones(len(logits)))
    thresholds = {f"{name}__threshold": 0.0 for name in ("cat", "scda") if name in method}
    bench = Bench(method, 75, images=method in ("tada", "dcan", "dcan+scda"), model__bottleneck=6, **thresholds)
    if bench.stage.begin_round:
        bench.begin_round()
    start = traverse_util.flatten_dict(bench.state.params, sep="/")
    for number, followed, layers, watched, expected in GAMES[method]:
        phase = bench.stage.phases[number]
        terms = jax.jit(lambda params, phase=phase: bench.terms(phase, params))
        gradients = jax.grad(lambda params, name=followed, terms=terms: math.prod(terms(params)[name]))(start)
        own = [path for path in start if layers in path and any(each.selects(path) for each in phase.optimisers)]
        assert any(layers in path for path in start)
        length = np.sqrt(sum(np.sum(gradients[path] ** 2) for path in own)) or 1
        moved = start | {path: start[path] - 0.01 * gradients[path] / length for path in own}
        assert np.sign(terms(moved)[watched].value - terms(start)[watched].value) == expected, (followed, layers)
