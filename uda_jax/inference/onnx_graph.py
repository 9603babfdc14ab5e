"""Turns a JAX function of one batch into an ONNX model, operation by operation.

It knows the operations that image classifiers use. Whatever does not depend on the input is computed here, and stored.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import onnx
from jax.extend import core
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

_OPSET, _IR_VERSION = 18, 8
# The function is traced for a batch of this size. It is prime, so an axis whose length it divides grows with the batch.
_BATCH = 100_003
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
_CALLS |= {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_ELEMENTWISE = {
    **{name: name.capitalize() for name in ("abs", "add", "and", "ceil", "cos", "div", "erf", "exp", "floor", "log")},
    **{name: name.capitalize() for name in ("max", "min", "mul", "neg", "not", "or", "sign", "sin", "sqrt", "sub")},
    **{"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less", "add_any": "Add"},
    **{"pow": "Pow", "tanh": "Tanh", "logistic": "Sigmoid", "copy": "Identity", "stop_gradient": "Identity"},
}
_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}


class _Tensor(NamedTuple):
    """A value in the ONNX graph. A value that is known in advance is an array instead."""

    name: str


_Value = _Tensor | np.ndarray | np.generic


def to_onnx(function: Callable[[jax.Array], dict[str, jax.Array]], name: str, row: jax.ShapeDtypeStruct) -> bytes:
    """Converts `function`, which takes a batch of such rows, and must treat each row on its own.

    The input is called `name`, and the outputs have the names under which the function returns them. The function
    gets the input in float32, because TensorRT accepts no operation on uint8 but a cast.

    Raises:
        NotImplementedError: If the function uses an operation that is not known here.
    """
    batch = jax.ShapeDtypeStruct((_BATCH, *row.shape), np.float32)
    program, shapes = jax.make_jaxpr(function, return_shape=True)(batch)
    graph = _Graph(_Tensor(name))
    graph.input = graph.node("Cast", graph.input, to=_type(np.float32))
    results = dict(zip(sorted(shapes), graph.run(program, [graph.input]), strict=True))
    graph.nodes += [
        helper.make_node("Identity", [graph.name_of(tensor)], [output]) for output, tensor in results.items()
    ]

    def described(name: str, dtype: DTypeLike, row_shape: Sequence[int]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, _type(dtype), ["batch", *row_shape])

    outputs = [
        described(output, shapes[output].dtype, shapes[output].shape[1:]) for output in sorted(shapes, reverse=True)
    ]
    whole = helper.make_graph(graph.nodes, "uda_jax", [described(name, row.dtype, row.shape)], outputs, graph.constants)
    model = helper.make_model(whole, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    model.producer_name = "uda-jax"
    onnx.checker.check_model(model)
    return model.SerializeToString()


class _Graph:
    """The nodes so far. A method that is named after one of JAX's primitives adds the nodes that compute it."""

    def __init__(self, input: _Tensor) -> None:
        self.input = input
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def run(self, program: Any, arguments: Sequence[_Value]) -> list[_Value]:
        jaxpr = getattr(program, "jaxpr", program)
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(program, "consts", ()), *arguments], strict=True)
        )

        def value_of(variable: Any) -> _Value:
            dtype = variable.aval.dtype
            return np.asarray(variable.val, dtype) if isinstance(variable, core.Literal) else values[variable]

        for equation in _needed(jaxpr):
            results = self._results(equation, list(map(value_of, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(value_of, jaxpr.outvars))

    def _results(self, equation: core.JaxprEqn, inputs: list[_Value]) -> Sequence[_Value]:
        primitive, options = equation.primitive, equation.params
        if primitive.name in _CALLS:
            return self.run(options[_CALLS[primitive.name]], inputs)
        shapes = [size for variable in equation.outvars for size in _shape_of(variable)]
        if not any(isinstance(value, _Tensor) for value in inputs) and not any(map(_grows, shapes)):
            result = primitive.bind(*map(jax.numpy.asarray, inputs), **options)
        elif primitive.name in _ELEMENTWISE:
            result = self.node(_ELEMENTWISE[primitive.name], *inputs)
        elif primitive.name in _REDUCTIONS:
            axes = _integers(options["axes"])
            result = self.node(_REDUCTIONS[primitive.name], *inputs, axes, keepdims=0, noop_with_empty_axes=1)
        elif rule := getattr(self, f"_{primitive.name}", None):
            result = rule(equation, *inputs, **options)
        else:
            raise NotImplementedError(f"it uses the operation {primitive.name}")
        return result if primitive.multiple_results else [result]

    def node(self, operator: str, *inputs: _Value, **attributes: Any) -> _Tensor:
        names = list(map(self.name_of, inputs))
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return _Tensor(output)

    def name_of(self, value: _Value) -> str:
        if isinstance(value, _Tensor):
            return value.name
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def shape(self, sizes: Sequence[int]) -> _Value:
        """The sizes as a vector, in which those that grow follow the real batch."""
        fixed = _integers([0 if _grows(size) else size for size in sizes])
        if not any(map(_grows, sizes)):
            return fixed
        per_row = _integers([size // _BATCH if _grows(size) else 0 for size in sizes])
        return self.node("Add", self.node("Mul", self.node("Shape", self.input, end=1), per_row), fixed)

    def reshaped(self, value: _Value, sizes: Sequence[int]) -> _Value:
        if not isinstance(value, _Tensor):
            return np.reshape(value, sizes)
        return self.node("Reshape", value, _integers([-1 if _grows(size) else size for size in sizes]))

    def transposed(self, value: _Value, order: Iterable[int]) -> _Value:
        order = [int(axis) for axis in order]
        if order == sorted(order):
            return value
        return self.node("Transpose", value, perm=order) if isinstance(value, _Tensor) else np.transpose(value, order)

    def _ne(self, equation: core.JaxprEqn, first: _Value, second: _Value) -> _Tensor:
        return self.node("Not", self.node("Equal", first, second))

    def _rsqrt(self, equation: core.JaxprEqn, value: _Value, **_: object) -> _Tensor:
        return self.node("Reciprocal", self.node("Sqrt", value))

    def _square(self, equation: core.JaxprEqn, value: _Value) -> _Tensor:
        return self.node("Mul", value, value)

    def _integer_pow(self, equation: core.JaxprEqn, value: _Value, y: int) -> _Tensor:
        return self.node("Pow", value, np.float32(y))

    def _erfc(self, equation: core.JaxprEqn, value: _Value) -> _Tensor:
        return self.node("Sub", np.float32(1), self.node("Erf", value))

    def _log1p(self, equation: core.JaxprEqn, value: _Value, **_: object) -> _Tensor:
        return self.node("Log", self.node("Add", value, np.float32(1)))

    def _expm1(self, equation: core.JaxprEqn, value: _Value, **_: object) -> _Tensor:
        return self.node("Sub", self.node("Exp", value), np.float32(1))

    def _clamp(self, equation: core.JaxprEqn, low: _Value, value: _Value, high: _Value) -> _Tensor:
        return self.node("Min", self.node("Max", value, low), high)

    def _select_n(self, equation: core.JaxprEqn, condition: _Value, if_false: _Value, if_true: _Value) -> _Tensor:
        return self.node("Where", condition, if_true, if_false)

    def _convert_element_type(
        self, equation: core.JaxprEqn, value: _Value, new_dtype: DTypeLike, **_: object
    ) -> _Tensor:
        return self.node("Cast", value, to=_type(new_dtype))

    def _argmax(self, equation: core.JaxprEqn, value: _Value, axes: Sequence[int], index_dtype: DTypeLike) -> _Tensor:
        return self.node("Cast", self.node("ArgMax", value, axis=axes[0], keepdims=0), to=_type(index_dtype))

    def _reshape(self, equation: core.JaxprEqn, value: _Value, **_: object) -> _Value:
        return self.reshaped(value, _shape_of(equation.outvars[0]))

    _squeeze = _reshape

    def _transpose(self, equation: core.JaxprEqn, value: _Value, permutation: Sequence[int]) -> _Value:
        return self.transposed(value, permutation)

    def _broadcast_in_dim(
        self,
        equation: core.JaxprEqn,
        value: _Value,
        shape: Sequence[int],
        broadcast_dimensions: Sequence[int],
        **_: object,
    ) -> _Value:
        own = dict(zip(broadcast_dimensions, _shape_of(equation.invars[0]), strict=True))
        value = self.reshaped(value, aligned := [own.get(axis, 1) for axis in range(len(shape))])
        return value if aligned == list(shape) else self.node("Expand", value, self.shape(shape))

    def _concatenate(self, equation: core.JaxprEqn, *values: _Value, dimension: int) -> _Tensor:
        return self.node("Concat", *values, axis=dimension)

    def _stack(self, equation: core.JaxprEqn, *values: _Value, axis: int) -> _Tensor:
        return self.node("Concat", *(self.node("Unsqueeze", value, _integers([axis])) for value in values), axis=axis)

    def _unstack(self, equation: core.JaxprEqn, value: _Value, axis: int) -> list[_Tensor]:
        return [self.node("Gather", value, np.int64(index), axis=axis) for index in range(len(equation.outvars))]

    def _tile(self, equation: core.JaxprEqn, value: _Value, reps: Sequence[int]) -> _Tensor:
        return self.node("Tile", value, self.shape(reps))

    def _slice(
        self,
        equation: core.JaxprEqn,
        value: _Value,
        start_indices: Sequence[int],
        limit_indices: Sequence[int],
        strides: Sequence[int] | None,
    ) -> _Tensor:
        ends = [2**62 if _grows(limit) else limit for limit in limit_indices]
        bounds = start_indices, ends, range(len(ends)), strides or [1] * len(ends)
        return self.node("Slice", value, *map(_integers, bounds))

    def _split(self, equation: core.JaxprEqn, value: _Value, sizes: Sequence[int], axis: int) -> list[_Tensor]:
        ends = np.cumsum(sizes)
        bounds = zip(ends - sizes, ends, strict=True)
        return [self.node("Slice", value, *map(_integers, ([start], [end], [axis]))) for start, end in bounds]

    def _pad(
        self, equation: core.JaxprEqn, value: _Value, filling: _Value, padding_config: Sequence[tuple[int, int, int]]
    ) -> _Tensor:
        before, after, between = zip(*padding_config, strict=True)
        if any(between):
            raise NotImplementedError("it pads between the entries of an array")
        return self.node("Pad", value, _integers([*before, *after]), filling)

    def _dot_general(
        self,
        equation: core.JaxprEqn,
        left: _Value,
        right: _Value,
        dimension_numbers: jax.lax.DotDimensionNumbers,
        **_: object,
    ) -> _Value:
        """Each operand becomes a stack of matrices, because runtimes are much faster at MatMul than at Einsum."""
        operands = []
        for side, (value, summed, shared) in enumerate(zip((left, right), *dimension_numbers, strict=True)):
            sizes = _shape_of(equation.invars[side])
            free = [axis for axis in range(len(sizes)) if axis not in (*summed, *shared)]
            groups = [[axis] for axis in shared] + ([summed, free] if side else [free, summed])
            value = self.transposed(value, [axis for group in groups for axis in group])
            operands.append(self.reshaped(value, [math.prod(sizes[axis] for axis in group) for group in groups]))
        return self._reshape(equation, self.node("MatMul", *operands))

    def _conv_general_dilated(self, equation: core.JaxprEqn, images: _Value, kernel: _Value, **options: Any) -> _Value:
        if set(options["lhs_dilation"]) != {1}:
            raise NotImplementedError("it uses a transposed convolution")
        of_images, of_kernel, of_result = options["dimension_numbers"]
        result = self.node(
            "Conv",
            *(self.transposed(images, of_images), self.transposed(kernel, of_kernel)),
            strides=list(options["window_strides"]),
            pads=_pads(options["padding"]),
            dilations=list(options["rhs_dilation"]),
            group=options["feature_group_count"],
        )
        return self.transposed(result, np.argsort(of_result))

    def _reduce_window_max(self, equation: core.JaxprEqn, maps: _Value, **options: Any) -> _Value:
        return self._pooled("MaxPool", maps, options)

    def _reduce_window_sum(self, equation: core.JaxprEqn, maps: _Value, **options: Any) -> _Tensor:
        means = self._pooled("AveragePool", maps, options, count_include_pad=1)
        return self.node("Mul", means, np.float32(math.prod(options["window_dimensions"])))

    def _pooled(self, operator: str, maps: _Value, options: dict[str, Any], **attributes: Any) -> _Value:
        window = options["window_dimensions"]
        if len(window) != 4 or {window[0], window[3], *options["base_dilation"], *options["window_dilation"]} != {1}:
            raise NotImplementedError("it pools over other axes than the height and the width")
        attributes |= {"kernel_shape": window[1:3], "strides": options["window_strides"][1:3]}
        pooled = self.node(
            operator, self.transposed(maps, (0, 3, 1, 2)), pads=_pads(options["padding"][1:3]), **attributes
        )
        return self.transposed(pooled, (0, 2, 3, 1))


def _needed(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    """The equations on which an output depends."""
    needed, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _shape_of(variable: core.Var | core.Literal) -> tuple[int, ...]:
    return cast(jax.core.ShapedArray, variable.aval).shape


def _grows(size: int) -> bool:
    return size > 0 and size % _BATCH == 0


def _integers(values: Iterable[int]) -> np.ndarray:
    return np.array(list(values), np.int64)


def _pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    return [int(pair[end]) for end in (0, 1) for pair in padding]


def _type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
