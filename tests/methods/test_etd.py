import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import expit, logsumexp

from tests.methods.support import Bench

pytestmark = pytest.mark.usefixtures("full_precision")


def costs(bench):
    def dense(rows, name):
        return rows @ bench.params[name]["kernel"] + bench.params[name]["bias"]

    queries = dense(dense(bench.source, "classifier"), "attention_0")
    keys = dense(dense(bench.target, "classifier"), "attention_1")
    return expit(queries @ keys.T) * cdist(bench.source, bench.target)


def by_sinkhorn(cost, smoothing):
    """The largest value that the dual can take."""
    v = np.zeros(cost.shape[1])
    for _ in range(200):
        u = -smoothing * logsumexp((v[None] - cost) / smoothing, axis=1, b=1 / len(v))
        v = -smoothing * logsumexp((u[:, None] - cost) / smoothing, axis=0, b=1 / len(u))
    return u.mean() + v.mean() - smoothing


@pytest.mark.full
def test_the_potentials_climb_to_the_transport_distance_that_sinkhorns_algorithm_finds():
    still = {"etd__attention_rate": 0.0, "train__learning_rate": 0.03, "train__schedule": "constant"}
    bench = Bench("etd", etd__smoothing=0.5, **still)
    params, expected = bench.params, by_sinkhorn(costs(bench), 0.5)
    found = []
    for _ in range(1000):
        found.append(bench.step()["potentials"])
        held = bench.state.params["etd"] | {"classifier": params["classifier"]}  # This keeps the costs as they were.
        bench.state = bench.state.replace(params={"etd": held})
    assert found[0] < expected - 0.5
    assert expected - 0.05 < found[-1] <= expected + 1e-4


def test_a_tiny_smoothing_does_not_overflow():
    bench = Bench("etd", etd__smoothing=1e-4)
    assert np.isfinite([list(bench.step().values()) for _ in range(10)]).all()
