"""A transformer's forward pass in PyTorch and in ONNX Runtime, for `speed.py`. The inputs are already normalised.

Each peer first tries several ways to divide the work, and keeps the fastest.
"""

import functools
import io
import itertools
import os
import tempfile
import timeit
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch._inductor.config
import transformers
from stopwatch import Stretch, serve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CORES = len(os.sched_getaffinity(0))
# The batch size, and the number of calls at a time, among which the cores are divided.
LAYOUTS = [(64, 1)] if DEVICE == "cuda" else [(2, 1), (8, 1), (1, CORES), (2, CORES), (4, CORES)]


class Features(torch.nn.Module):
    def __init__(self, backbone: str) -> None:
        super().__init__()
        if "siglip" in backbone:
            self.model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig())
        else:  # With positions for 224 pixels, so that they need no resizing.
            config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, patch_size=14, image_size=224)
            self.model = transformers.Dinov2Model(config)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images).pooler_output


def with_torch(backbone: str, precision: str, images: int) -> Stretch:
    """It uses fused attention, weights in the type of the computation, and `torch.compile` if that is faster."""
    dtype = getattr(torch, precision)
    model = Features(backbone).eval().to(DEVICE, dtype)
    torch._inductor.config.freezing = True  # The weights are packed once for the CPU's kernels.

    def run(network: Callable[..., torch.Tensor], batch: int, calls: int) -> None:
        torch.set_num_threads(CORES // calls)
        inputs = torch.randn(batch, 3, 224, 224, dtype=dtype, device=DEVICE)
        in_threads(torch.inference_mode()(lambda: network(inputs).cpu()), images // batch, calls)

    eager = fastest(functools.partial(run, model, *layout) for layout in LAYOUTS)
    batch, calls = eager.args[1:]
    compiled = torch.compile(model, dynamic=False)
    torch.set_num_threads(CORES // calls)
    with torch.inference_mode():  # Compiles before several threads call it.
        compiled(torch.randn(batch, 3, 224, 224, dtype=dtype, device=DEVICE))
    return Stretch(fastest([eager, functools.partial(run, compiled, batch, calls)]), images)


def with_onnx(backbone: str, precision: str, images: int) -> Stretch:
    """It uses all of ONNX Runtime's graph optimisations. That has no bfloat16 kernels for these CPUs, but has int8."""
    import onnx
    import onnxruntime.quantization

    file, example = io.BytesIO(), (torch.randn(2, 3, 224, 224),)
    names = {"input_names": ["images"], "dynamic_axes": {"images": [0]}}
    torch.onnx.export(Features(backbone).eval(), example, file, dynamo=False, opset_version=20, **names)
    graph = file.getvalue()
    if precision == "int8":
        with tempfile.NamedTemporaryFile(suffix=".onnx") as rounded:
            onnxruntime.quantization.quantize_dynamic(onnx.load_from_string(graph), rounded.name, ["MatMul"])
            graph = Path(rounded.name).read_bytes()

    @functools.cache
    def session(calls: int) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORES // calls
        return onnxruntime.InferenceSession(graph, options)

    def run(batch: int, calls: int) -> None:
        inputs = {"images": torch.randn(batch, 3, 224, 224).numpy()}
        in_threads(functools.partial(session(calls).run, None, inputs), images // batch, calls)

    return Stretch(fastest(functools.partial(run, *layout) for layout in LAYOUTS), images)


def in_threads(function: Callable[[], object], count: int, threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda call: call(), itertools.repeat(function, count)))


def fastest(runs: Iterable[functools.partial]) -> functools.partial:
    return min(runs, key=lambda run: min(timeit.repeat(run, number=1, repeat=2)))


if __name__ == "__main__":
    makers = {"with_torch": with_torch, "with_onnx": with_onnx}
    serve(makers, lambda: torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0)
