"""What can be shown about TPUs and GPUs without one."""

import importlib.util
import re

import jax
import numpy as np
import pytest

from tests.support import METHOD_NAMES, assert_same_run_but_for_rounding
from uda_jax import losses, train_and_evaluate
from uda_jax.cli.compile import abstract_run, loop_lengths, programs, transfers
from uda_jax.models import transformer
from uda_jax.models.architectures import BACKBONES
from uda_jax.settings.defaults import settings_of
from uda_jax.training import data_loader

full = pytest.mark.full


def run_for(config, devices):
    return abstract_run(settings_of(config), devices, 2**34)


@pytest.mark.parametrize(
    "method", [name if name == "scda" else pytest.param(name, marks=full) for name in METHOD_NAMES]
)
def test_a_step_lowers_for_tpu_and_cuda_with_no_call_to_python(make_config, eight_devices, monkeypatch, method):
    monkeypatch.setattr(data_loader, "_steps_per_call", lambda settings, parallelism: 20)
    run = run_for(make_config(method=method, train__precision="bfloat16", data__warp=1.0), eight_devices)
    for stage in run.state.stages:
        program, arguments = run.steps(stage)
        for platform in ("tpu", "cuda"):
            text = jax.export.export(program, platforms=[platform])(*arguments).mlir_module()
            assert "stablehlo.convolution" in text
            assert not re.search(r"custom_call @\w*callback|stablehlo\.(infeed|outfeed|send|recv)", text)


@pytest.mark.parametrize(
    ("method", "stream", "parallel"),
    [
        ("scda", False, "jit"),
        *(
            pytest.param("pfan", stream, parallel, marks=full)
            for stream in (False, True)
            for parallel in ("jit", "pmap")
        ),
    ],
)
def test_no_image_and_no_weight_is_gathered_between_devices(make_config, eight_devices, method, stream, parallel):
    config = make_config(method=method, data__stream=stream, parallel=parallel, data__image_size=21)
    for name, compiled in programs(run_for(config, eight_devices)):
        moved = transfers(compiled)
        assert moved, name
        for kind, shapes, _ in moved:
            # The stored side is 24. Only gradients, which are summed, have a kernel's four axes.
            assert not any({21, 24} & set(shape) and shape[-1] == 3 for shape in shapes), (name, kind, shapes)
            assert kind == "all-reduce" or all(len(shape) < 4 for shape in shapes), (name, kind, shapes)


@pytest.mark.parametrize("name", [name for name, architecture in BACKBONES.items() if architecture.is_dense])
def test_no_transformer_asks_for_an_algorithm_that_a_t4_lacks(name):
    backbone, images = BACKBONES[name].build(depth=1, dtype="bfloat16"), np.zeros((2, 32, 32, 3), np.float32)
    variables = jax.eval_shape(lambda: backbone.init(jax.random.key(0), images, train=False))

    def for_cuda(function, *arguments):
        return jax.jit(jax.grad(function)).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()

    assert "algorithm" not in for_cuda(
        lambda variables: backbone.apply(variables, images, train=False).pooled.sum(), variables
    )
    assert "algorithm" in for_cuda(
        lambda rows: jax.nn.dot_product_attention(rows, rows, rows).sum(), images.astype("bfloat16")
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02)])
def test_our_attention_equals_that_of_jax(full_precision, dtype, tolerance):
    inputs = np.random.default_rng(0).normal(size=(3, 2, 9, 4, 16)).astype(dtype)
    expected = jax.nn.dot_product_attention(*inputs.astype("float32"))
    np.testing.assert_allclose(transformer._attention(*inputs).astype("float32"), expected, atol=tolerance)


@pytest.mark.parametrize(("rows", "most_iterations"), [(256, 0), (1024, 8)])
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_pdd_on_domainnets_classes_is_a_few_blocks_on_an_accelerator(platform, rows, most_iterations):
    logits, labels = jax.ShapeDtypeStruct((rows, 345), "float32"), jax.ShapeDtypeStruct((rows,), "int32")
    gradients = jax.jit(jax.grad(lambda *inputs: sum(losses.prediction_distribution_discrepancy(*inputs)), (0, 2)))
    traced = gradients.trace(logits, labels, logits)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    lengths = [int(length) for length in re.findall(r"stablehlo.while.*\n\s*cond {\n.*constant dense<(\d+)>", text)]
    assert len(lengths) == text.count("stablehlo.while")
    assert sum(lengths) <= most_iterations
    assert list(loop_lengths(traced.jaxpr.jaxpr)) == lengths


@pytest.mark.full
def test_the_compile_command_needs_no_data_and_reports_the_costs(make_config, launch, tmp_path):
    config = make_config(data__source="nowhere", data__target="nowhere")
    output = launch.one(config, tmp_path / "run", "compile", "--devices=cpu-4").ends_with(0)
    assert re.search(r"A step, on each device:\n  memory: .*\n  GFLOP: .*\n(.*\n)*  all-reduce: \d+, with", output)
    assert "a step runs no loop" in output
    assert not (tmp_path / "run").exists()


@full
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the TPU's compiler: pip install '.[tpu]'")
@pytest.mark.parametrize("name", ["scda_domainnet", "pfan_office31"])
@pytest.mark.parametrize("devices", ["v5litepod-8", "v5litepod-32"])
def test_the_tpu_compiler_accepts_the_papers_steps(launch, tmp_path, name, devices):
    flags = "compile", f"--config={name}", f"--devices={devices}", "--config.train.batch_size=128"
    assert "Every program fits" in launch.one({}, tmp_path / "run", *flags).ends_with(0)


@full
def test_gradient_checkpointing_repeats_work_and_changes_no_result(make_config, tmp_path):
    resnet = {"model__backbone": "resnet18", "model__weights": "none", "data__image_size": 64, "train__steps": 1}
    operations = []
    for on in (False, True):
        config = make_config(model__gradient_checkpointing=on, **resnet)
        train_and_evaluate(config, tmp_path / str(on))
        run = run_for(config, jax.devices()[:1])
        program, arguments = run.steps(run.state.stages[0])
        operations.append(program.lower(*arguments).cost_analysis()["flops"])
    assert 1.15 < operations[1] / operations[0] < 1.4
    assert_same_run_but_for_rounding(tmp_path / "True", tmp_path / "False")


@pytest.mark.full
def test_the_profiler_leaves_a_trace(make_config, tmp_path):
    train_and_evaluate(make_config(train__profile=True), tmp_path / "run")
    (trace,) = tmp_path.glob("run/plugins/profile/*/*.xplane.pb")
    assert b"jit_run" in trace.read_bytes()


@full
def test_a_second_command_compiles_nothing_again(make_config, launch, tmp_path):
    environment = {"JAX_COMPILATION_CACHE_DIR": None, "JAX_LOG_COMPILES": "1"}
    first, second = (launch.one(make_config(), tmp_path / name, **environment).ends_with(0) for name in "ab")
    assert ["Persistent compilation cache hit for 'jit_run'" in output for output in (first, second)] == [False, True]
    assert list(tmp_path.glob("cache/compiled/jit_run-*"))
