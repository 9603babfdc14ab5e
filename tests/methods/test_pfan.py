import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import expit, log_softmax

from tests.methods.support import LABELS, Bench, class_means
from tests.support import assert_same_bits, before_each_call, read_checkpoint, read_metrics
from uda_jax import losses, train_and_evaluate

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
    changes |= {"pfan__literal": literal, "pfan__fixed_labels": True}
    bench = Bench("pfan", at_step=28, pfan__pretraining=0.2, **changes)
    settings = bench.settings.methods[0][1]
    kept, classifier, rows = bench.begin_round(), bench.params["classifier"], slice(0, 18)
    chosen = np.flatnonzero(kept["selected"][rows])

    def aligned(local, overall):
        local = 0.3 * local + 0.7 * overall if settings.adaptive and not literal else local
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
    assert metrics["domain"] == pytest.approx(2 * np.log(2), rel=0.25)
    others = ramp * metrics["domain"] + settings.alignment_weight * ramp * alignment
    assert metrics["loss"] == pytest.approx(cross_entropy + others, rel=1e-4)


AS_PUBLISHED = {
    **dict.fromkeys(["fixed_labels", "round_mean", "summed_alignment", "selected_batches"], True),
    **{"bare_bottleneck": True, "floor": 0.0},
}


def after_two_steps(**settings):
    bench = Bench("pfan", model__bottleneck=6, **{f"pfan__{name}": value for name, value in settings.items()})
    bench.begin_round(2)
    return [bench.step(rows) for rows in (slice(0, 12), slice(12, 24))]


@pytest.mark.full
def test_literal_is_the_sum_of_the_switches():
    assert after_two_steps(literal=True, threshold_growth=0.2) == after_two_steps(**AS_PUBLISHED, threshold_growth=0.2)


@pytest.mark.full
def test_each_switch_changes_training_by_itself():
    usual = after_two_steps(rounds=4)
    assert [name for name, value in AS_PUBLISHED.items() if after_two_steps(rounds=4, **{name: value}) == usual] == []


@pytest.mark.parametrize("fixed", [False, True])
def test_a_step_labels_its_batch_anew_unless_the_labels_are_fixed(fixed):
    bench = Bench("pfan", pfan__fixed_labels=fixed, pfan__selection="all", pfan__adaptive=False)
    labels = bench.begin_round()["pseudo_labels"]
    bench.target = np.roll(bench.target, 1, axis=0)  # Every image now looks like another class.
    target = class_means(bench.target, labels if fixed else np.roll(labels, 1))
    expected = 100 * np.mean((class_means(bench.source, LABELS) - target) ** 2)
    assert bench.step()["alignment"] == pytest.approx(expected, rel=1e-4)


def test_at_the_logits_the_prototypes_are_those_from_before_the_temperature():
    bench = Bench("pfan", pfan__layer="logits")
    logits = bench.source @ bench.params["classifier"]["kernel"] + bench.params["classifier"]["bias"]
    assert_allclose(bench.begin_round()["source"].centres, class_means(logits, LABELS), atol=1e-5)
    assert bench.params["discriminator"]["dense1"]["kernel"].shape[0] == 3


def test_with_scda_pdd_sees_logits_that_only_its_own_temperature_has_divided():
    bench = Bench("pfan+scda", scda__threshold=0.0)
    classifier = bench.params["classifier"]
    source, target = (rows @ classifier["kernel"] + classifier["bias"] for rows in (bench.source, bench.target))
    expected = losses.prediction_distribution_discrepancy(source, LABELS, target, temperature=10.0, threshold=0.0)
    metrics = bench.step()
    assert_allclose([metrics["pdd_intra"], metrics["pdd_inter"]], expected, rtol=1e-3)


def test_a_step_advances_the_running_means_and_a_round_starts_them_afresh():
    bench = Bench("pfan", pfan__round_mean=True)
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
    changes |= {"pfan__alignment_weight": 0.0}  # On these easy images, the alignment would get all of them selected.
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
    covered = set(state["method_state/pfan/pseudo_labels"][state["method_state/pfan/selected"]])
    assert lines[-1]["pfan/classes_covered"] == len(covered) > 0
    assert "pseudo_label_accuracy" in lines[-1]

    (tmp_path / "run" / "result.json").unlink()
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "20")
    train_and_evaluate(config, tmp_path / "run")
    assert_same_bits(read_checkpoint(tmp_path / "run"), state)
    assert read_metrics(tmp_path / "run") == lines
