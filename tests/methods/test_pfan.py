import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import expit, log_softmax

from tests.methods.support import LABELS, Bench, class_means
from tests.support import assert_same_bits, before_each_call, read_checkpoint, read_metrics
from uda_jax import train_and_evaluate

pytestmark = pytest.mark.usefixtures("full_precision")


def easy_to_hard(bench, m):
    cosines = 1 - cdist(bench.target, class_means(bench.source, LABELS), "cosine")
    return cosines.argmax(axis=1), cosines.max(axis=1) >= expit(0.8 * (m + 1)) - 0.01


def test_the_literal_first_round_is_equations_1_to_6_with_m_equal_to_1():
    bench = Bench("pfan", pfan__literal=True)
    kept, (labels, selected) = bench.begin_round(), easy_to_hard(bench, m=1)
    assert 3 < selected.sum() < 20
    assert kept["round"] == 1
    assert_array_equal(kept["pseudo_labels"], labels)
    assert_array_equal(kept["selected"], selected)
    assert_allclose(kept["source"].centres, class_means(bench.source, LABELS), atol=1e-6)
    assert_allclose(kept["target"].centres, class_means(bench.target[selected], labels[selected]), atol=1e-6)


def test_by_default_the_selection_grows_to_its_floor_where_the_literal_one_shrinks():
    shares = {}
    for literal in (False, True):
        bench = Bench("pfan", pfan__literal=literal, pfan__rounds=4)
        shares[literal] = [bench.begin_round(number)["selected"].mean() for number in (0, 2, 3)]
    assert shares[False][0] <= shares[False][1] < shares[False][2]
    assert 0.8 <= shares[False][2] < 1
    assert shares[True][0] > shares[True][1] >= shares[True][2]


def test_the_selections_ablations_take_as_many_at_random_or_all():
    easy, random, full = (
        Bench("pfan", pfan__selection=name).begin_round()["selected"] for name in ("easy_to_hard", "random", "all")
    )
    assert random.sum() == easy.sum()
    assert np.any(random != easy)
    assert full.all()


@pytest.mark.parametrize("literal", [False, True])
@pytest.mark.parametrize("ablation", [{}, {"adaptive": False}, {"alignment_weight": 0.0}, {"temperature": 1.0}])
def test_the_loss_is_equation_12_without_what_an_ablation_removes(ablation, literal):
    changes = {f"pfan__{name}": value for name, value in ablation.items()}
    bench = Bench("pfan", at_step=28, pfan__pretraining=0.2, pfan__literal=literal, **changes)
    settings = bench.settings.methods[0][1]
    kept, classifier, rows = bench.begin_round(), bench.params["classifier"], slice(0, 18)
    chosen = np.flatnonzero(kept["selected"][rows])

    def aligned(local, overall):
        share = np.diag(1 - cdist(local, overall, "cosine"))[:, None] ** 2 if settings.adaptive else 1
        return share * local + (1 - share) * overall

    source = aligned(class_means(bench.source[rows], LABELS[rows]), kept["source"].centres)
    target = aligned(class_means(bench.target[chosen], kept["pseudo_labels"][chosen]), kept["target"].centres)
    alignment = np.sum((source - target) ** 2) * (1 if literal else 100 / source.size)
    logits = (bench.source[rows] @ classifier["kernel"] + classifier["bias"]) / ablation.get("temperature", 1.8)
    cross_entropy = -log_softmax(logits, axis=1)[np.arange(18), LABELS[rows]].mean()

    metrics, ramp = bench.step(rows), 2 * expit(10 * 0.1) - 1
    assert metrics["alignment"] == pytest.approx(alignment, rel=1e-4)
    assert metrics["cross_entropy"] == pytest.approx(cross_entropy, rel=1e-4)
    assert metrics["domain"] == pytest.approx(np.log(2) * (2 if literal else 1), rel=0.25)
    others = (ramp if literal else 1) * metrics["domain"] + settings.alignment_weight * ramp * alignment
    assert metrics["loss"] == pytest.approx(cross_entropy + others, rel=1e-4)


def test_a_step_advances_the_running_means_and_a_round_starts_them_afresh():
    bench = Bench("pfan")
    bench.begin_round()
    bench.step(slice(0, 12))
    bench.step(slice(12, 14))  # Class 2 is absent.
    first = class_means(bench.source[:12], LABELS[:12])
    assert_array_equal(bench.kept["source"].counts, [2, 2, 1])
    assert_allclose(bench.kept["source"].running_means, [*(first[:2] + bench.source[12:14]) / 2, first[2]], atol=1e-6)
    assert not bench.begin_round(1)["source"].counts.any()


def test_with_an_empty_selection_the_literal_form_trains_on_the_source_alone():
    bench = Bench("pfan", pfan__literal=True, pfan__threshold_growth=99.0)
    assert not bench.begin_round()["selected"].any()
    metrics = bench.step()
    assert metrics["alignment"] == metrics["domain"] == 0
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(bench.state))


@pytest.mark.full
@pytest.mark.parametrize("literal", [False, True])
def test_only_the_literal_form_draws_its_batches_from_the_selection(make_config, tmp_path, literal):
    drawn = set()

    def record(call):
        if call.steps.start >= 20:
            drawn.update(np.asarray(call.replicated.indices)[: len(call.steps), 1].ravel().tolist())

    changes = {"pfan__literal": literal, "pfan__pretraining": 0.0, "pfan__threshold_growth": 2.0}
    with before_each_call(record):
        train_and_evaluate(
            make_config(method="pfan", train__steps=40, model__freeze_backbone=True, **changes), tmp_path / "run"
        )
    selected = set(np.flatnonzero(read_checkpoint(tmp_path / "run")["method_state/pfan/selected"]).tolist())
    assert 0 < len(selected) < 39
    assert drawn == (selected if literal else set(range(39)))


@pytest.mark.full
@pytest.mark.parametrize("literal", [False, True])
def test_every_round_is_logged_and_a_run_resumed_within_one_equals_an_unbroken_one(make_config, tmp_path, literal):
    schedule = {"train__steps": 20, "train__log_every": 7, "train__checkpoint_every": 14, "pfan__pretraining": 0.2}
    config = make_config(method="pfan", pfan__rounds=2, pfan__literal=literal, **schedule)
    train_and_evaluate(config, tmp_path / "run")
    state, lines = read_checkpoint(tmp_path / "run"), read_metrics(tmp_path / "run")
    assert [(line["step"], line.get("round")) for line in lines] == [(4, None), (7, 1), (12, 1), (14, 2), (20, 2)]
    assert lines[-1]["pfan/threshold"] == pytest.approx(expit(2.4) - 0.01)
    assert lines[-1]["pfan/selected_share"] == pytest.approx(state["method_state/pfan/selected"].mean())
    assert lines[-1]["pfan/classes_covered"] == state["method_state/pfan/target/present"].sum() > 0
    assert "pseudo_label_accuracy" in lines[-1]

    (tmp_path / "run" / "result.json").unlink()
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "20")
    train_and_evaluate(config, tmp_path / "run")
    assert_same_bits(read_checkpoint(tmp_path / "run"), state)
    assert read_metrics(tmp_path / "run") == lines
