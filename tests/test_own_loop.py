"""`create_train_state` and `make_train_step`, and the optimisers."""

import jax
import numpy as np
import optax
import pytest
from flax import traverse_util
from uda_jax.configs import base_config

import uda_jax
from tests.support import before_each_call, read_checkpoint, read_metrics, train_in_own_loop
from uda_jax import InputError

LABELS = np.arange(48) % 3
SOURCE, TARGET = (3 * np.eye(5)[LABELS] + np.random.default_rng(0).normal(size=(2, 48, 5)) / 2).astype(np.float32)
BATCH = {"source": SOURCE, "source_labels": LABELS, "target": TARGET}
SMALL = {"model.bottleneck": 16, "model.discriminator": 16, "train.batch_size": 16, "train.steps": 60}
METHODS = sorted(
    set(base_config().keys()) - {"data", "model", "train", "seed", "method", "parallel"} | {"source_only", "auto"}
)
NEED_IMAGES = ("dcan", "tada")


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[pytest.mark.full] * (name in NEED_IMAGES)) for name in METHODS]
)
def test_every_method_learns(method):
    config = SMALL | {"method": method, "train.learning_rate": 0.02, "mada.width": 8, "tada.width": 8}
    config |= {"att.threshold": 0.3, "att.rounds": 2, "mcd.encoder_steps": 2}
    source, target = SOURCE, TARGET
    if method in NEED_IMAGES:
        config |= {"model.backbone": "small_cnn", "data.image_size": 8}
        source, target = (np.broadcast_to(rows[:, None, None, :3], (48, 8, 8, 3)) for rows in (source, target))
    state, metrics = train_in_own_loop(config, source, LABELS, target)
    assert np.mean(state.predict(target).logits.argmax(axis=1) == LABELS) > 0.9
    assert all(np.isfinite(values).all() for values in metrics.values())
    assert any(name.startswith(f"{method}/") and values.any() for name, values in metrics.items())


@pytest.mark.parametrize(
    "method", ["scda", *(pytest.param(name, marks=pytest.mark.full) for name in ("shot", "att", "cat"))]
)
def test_rows_whose_label_is_no_class_teach_nothing(method):
    config = SMALL | {"method": method, "train.learning_rate": 0.02, "att.threshold": 0.3, "att.rounds": 2}
    is_known = np.arange(48) < 24
    state, metrics = train_in_own_loop(config, SOURCE, np.where(is_known, LABELS, -1), TARGET)
    _, expected = train_in_own_loop(config, SOURCE, np.where(is_known, LABELS, -100), TARGET)
    np.testing.assert_array_equal(metrics["loss"], expected["loss"])
    assert np.mean(state.predict(SOURCE).logits.argmax(axis=1) == LABELS) > 0.9


@pytest.mark.parametrize("method", ["pfan", "adda", "mcd+scda"])
@pytest.mark.full
def test_it_is_the_step_that_a_run_takes(tmp_path, method):
    np.savez(tmp_path / "source.npz", features=SOURCE, labels=LABELS)
    np.savez(tmp_path / "target.npz", features=TARGET)
    config = SMALL | {
        "method": method,
        "pfan.rounds": 2,
        "train.steps": 10,
        "train.log_every": 1,
        "train.report": False,
    }
    files = {f"data.{role}": str(tmp_path / f"{role}.npz") for role in ("source", "target")}
    with before_each_call((calls := []).append):
        uda_jax.train_and_evaluate(config | files, tmp_path / "run")

    source, target, labels = (rows[:48] for rows in (*calls[0].replicated.resident, calls[0].replicated.source_labels))
    state = uda_jax.create_train_state(config, source, 3, num_targets=48)
    train_step, domains = (
        jax.jit(uda_jax.make_train_step(state)),
        {"source": source, "source_labels": labels, "target": target},
    )
    for call, line in zip(calls, read_metrics(tmp_path / "run"), strict=True):
        chosen, index = call.replicated.indices[0]
        batch = {
            "source": source[chosen],
            "source_labels": labels[chosen],
            "target": target[index],
            "target_index": index,
        }
        state, metrics = train_step(state, batch, domains)
        assert metrics["loss"] == pytest.approx(line["loss"], abs=1e-4)
    saved = read_checkpoint(tmp_path / "run")
    for path, array in traverse_util.flatten_dict({"params": state.params}, sep="/").items():
        np.testing.assert_allclose(array, saved[path], atol=1e-4, err_msg=path)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"schedule": "constant", "nesterov": False},
            optax.chain(optax.add_decayed_weights(1e-3), optax.sgd(0.01, 0.9)),
        ),
        (
            {"optimiser": "adamw", "schedule": "cosine"},
            optax.adamw(optax.cosine_decay_schedule(1e-3, 4), weight_decay=1e-3),
        ),
        (
            {"schedule": "constant", "momentum": 0.0, "weight_decay": 0.0, "warmup_steps": 3, "clip_norm": 0.5},
            optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(optax.linear_schedule(0.01 / 3, 0.01, 2))),
        ),
        ({"optimiser": optax.lion(0.1)}, optax.lion(0.1)),
    ],
    ids=["sgd", "adamw", "warm-up and clipping", "any transformation"],
)
def test_the_optimiser_keys_do_what_optax_does(changes, expected):
    config = base_config()
    config.method, config.model.bottleneck = "source_only", 0
    config.train.update(changes, steps=4)
    state = uda_jax.create_train_state(config, SOURCE, 3)
    params, opt_state = state.params, expected.init(state.params)
    for number in range(4):
        grads = jax.tree.map(lambda array, number=number: np.cos(3 * np.asarray(array) + number), params)
        updates, opt_state = expected.update(grads, opt_state, params)
        params, state = optax.apply_updates(params, updates), state.apply_gradients(grads=grads)
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-6), state.params, params)


@pytest.mark.full
def test_a_run_with_an_optax_transformation_resumes_only_with_one(make_config, tmp_path):
    config = make_config(train__optimiser=optax.adam(0.01), train__clip_norm=1.0, train__checkpoint_every=3)
    uda_jax.train_and_evaluate(config, tmp_path / "run")
    config.train.extra_steps = 2
    assert uda_jax.train_and_evaluate(config, tmp_path / "run")["steps"] == 8
    assert read_checkpoint(tmp_path / "run")["opt_state/backbone/inner_state/0/0/count"] == 8
    with pytest.raises(InputError, match=r"train\.optimiser is custom"):
        uda_jax.train_and_evaluate(make_config(train__extra_steps=4), tmp_path / "run")


@pytest.mark.parametrize(
    ("config", "inputs", "num_targets", "batch", "message"),
    [
        ({"method": "pfan"}, SOURCE, 0, BATCH, "Pass num_targets"),
        ({"method": "cat"}, SOURCE, 48, BATCH, "`batch` lacks 'target_index'"),
        ({"method": "adda"}, SOURCE, 0, BATCH, "Pass them as the step's `domains`"),
        ({}, SOURCE, 0, BATCH | {"target": TARGET[:5]}, "Give them all one length"),
        ({}, np.zeros((2, 3, 8, 8), np.uint8), 0, BATCH, r"images \[rows, side, side, 3\]"),
        ({}, np.zeros((2, 8, 8, 3), np.uint8), 0, BATCH, "8 pixels wide.*need 256 in uint8"),
        ({"fixmatch.decay": 2.0, "method": "fixmatch"}, SOURCE, 0, BATCH, "fixmatch.decay is 2.0"),
    ],
)
def test_a_mistake_is_explained(config, inputs, num_targets, batch, message):
    def take_a_step():
        state = uda_jax.create_train_state(SMALL | config, inputs, 3, num_targets=num_targets)
        jax.eval_shape(uda_jax.make_train_step(state), state, batch)

    with pytest.raises(InputError, match=message):
        take_a_step()
