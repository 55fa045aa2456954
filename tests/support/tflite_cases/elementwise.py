"""Arithmetic, functions, reductions and changes of type."""

import numpy as np

from tests.support.tflite_cases.base import ALL, NARROW, case, fused


def _broadcast_shapes(f):
    shape = f.sizes(f.between(1, 4))
    left, right = ([f.pick(size, size, size, 1) for size in shape] for _ in range(2))
    shapes = f.pick([shape, shape], [left, right[f.between(0, len(shape)) :]])
    return *shapes[:: f.pick(1, -1)], np.broadcast_shapes(*shapes)


@case(ALL, "ADD", "SUB", "MUL", "SQUARED_DIFFERENCE")
def arithmetic(f, kind):
    left, right, shape = _broadcast_shapes(f)
    inputs = [f.input(left, f.pick(4, 0.5)), f.pick(f.input, f.input, f.constant)(right)]
    y = f.activation(shape, 40 if kind == "SQUARED_DIFFERENCE" else 8)
    options = {} if kind == "SQUARED_DIFFERENCE" else {"table": kind.title(), **fused(f)}
    return f.add(kind, inputs, y, **options)


@case(NARROW)
def div(f, kind):
    left, right, shape = _broadcast_shapes(f)
    x, y = (f.feed(f.tensor(each, f.dtype, 0.03, 0)) for each in (left, right))
    # For a small dividend, TFLite Micro shifts by more than 31 bits, which C leaves undefined.
    f.draw = lambda *wanted: np.asarray(
        (drawn := f.values(*wanted)) + np.int8(40) * ((drawn > -20) & (drawn < 20))
    )
    return f.add(kind, [x, y], f.activation(shape, 8), "Div", **fused(f))


@case(ALL, "MINIMUM", "MAXIMUM")
def extremum(f, kind):
    left, right, shape = _broadcast_shapes(f)
    x = f.input(left)
    return f.add(kind, [x, f.feed(f.like(x, right))], f.like(x, shape))


@case(ALL)
def prelu(f, kind):
    shape = f.sizes(f.between(2, 4))
    dtype = "float32" if f.dtype == "float32" else "int8"
    slopes = f.constant(f.pick(shape[1:], [1] * (len(shape) - 2) + shape[-1:], [1]), 0.5, dtype)
    return f.add(kind, [f.input(shape), slopes], f.activation(shape))


def _every_value(f, reach=None):
    """An input that holds every value of its type."""
    if f.dtype != "float32":
        limits = np.iinfo(f.dtype)
        f.draw = lambda *_: np.arange(limits.min, limits.max + 1).astype(f.dtype).reshape(2, -1)
    return f.input([2, 32768 if f.dtype == "int16" else 128], reach or 2 ** f.random.uniform(-1, 5))


@case(ALL, "RELU", "RELU6", "ABS", "LEAKY_RELU")
@case(NARROW, "ELU", "HARD_SWISH")
@case(["float32"], "EXP", "NEG", "SIN", "COS", "SQUARE", "FLOOR", "CEIL", "ROUND")
def function(f, kind):
    x = _every_value(f, reach := 2 ** f.random.uniform(-1, 5))
    y = f.like(x, f.shape(x)) if kind == "RELU6" else f.activation(f.shape(x), reach)
    slope = f.pick(0.2, 0.01, 1.5, 0.3 if f.dtype == "int16" else -0.3)
    return f.add(
        kind, [x], y, **({"table": "LeakyRelu", "alpha": slope} if "LEAKY" in kind else {})
    )


@case(NARROW, "RSQRT")
@case(["float32"], "SQRT", "LOG")
def function_of_positive_values(f, kind):
    x = f.feed(f.tensor([2, 128], f.dtype, f.random.uniform(0.001, 0.1), -128))
    f.draw = lambda *wanted: np.asarray(
        np.abs(f.values(*wanted)) if f.dtype == "float32" else f.values(*wanted)
    )
    return f.add(kind, [x], f.activation([2, 128]))


@case(ALL, "LOGISTIC", "TANH")
def sigmoid(f, kind):
    x = _every_value(f)
    if f.dtype != "float32" and f.pick(0, 1):
        scale = f.pick(2.0**-12, 2.0**-11, 2.0**-13) if f.dtype == "int16" else f.pick(3724.0, 1.0)
        f.graph.tensors[x].quantization.scale = [scale]
    grid = (
        (2**-15, 0) if f.dtype == "int16" else (1 / 128, 0) if kind == "TANH" else (1 / 256, -128)
    )
    return f.add(kind, [x], f.tensor(f.shape(x), f.dtype, *grid))


@case(ALL, "SOFTMAX")
@case(["int8"], "SOFTMAX_TO_INT16")
@case(NARROW, "LOG_SOFTMAX", "L2_NORMALIZATION")
def along_rows(f, kind):
    shape = [*f.sizes(f.between(1, 3)), f.pick(1, 2, 10, 37, 200)]
    x = f.input(shape, 2 ** f.random.uniform(-1, 6))
    grid = {
        "SOFTMAX": (f.dtype, 2**-15, 0) if f.dtype == "int16" else (f.dtype, 1 / 256, -128),
        "SOFTMAX_TO_INT16": ("int16", 2**-16, -32768),
        "LOG_SOFTMAX": (f.dtype, 1 / 16, 127),
        "L2_NORMALIZATION": (f.dtype, 1 / 128, 0),
    }[kind]
    if kind.startswith("SOFTMAX"):
        return f.add("SOFTMAX", [x], f.tensor(shape, *grid), "Softmax", beta=f.pick(1.0, 1.0, 0.3))
    return f.add(kind, [x], f.tensor(shape, *grid), "L2Norm" if "L2" in kind else None)


@case(ALL, "MEAN", "SUM")
@case(NARROW, "REDUCE_MAX", "REDUCE_MIN")
def reduction(f, kind):
    shape, keep = f.sizes(rank := f.between(1, 4), 7), f.pick(False, True)
    axes = f.random.integers(-rank, rank, f.between(1, rank)).tolist()
    reduced = np.zeros(shape).sum(tuple({axis % rank for axis in axes}), keepdims=keep).shape
    x = f.input(shape)
    y = (
        f.like(x, reduced)
        if "REDUCE" in kind
        else f.activation(reduced, 30 if kind == "SUM" else 4)
    )
    return f.add(kind, [x, f.integers(axes)], y, "Reducer", keepDims=keep)


@case(NARROW, "ARG_MAX", "ARG_MIN")
def position(f, kind):
    shape = f.sizes(rank := f.between(1, 4), 9)
    axis = f.between(-rank, rank - 1)
    y = f.tensor(np.delete(shape, axis), "int32")
    table = kind.title().replace("_", "")
    return f.add(kind, [f.input(shape), f.integers(axis)], y, table, outputType=2)


@case(["int8"])
def quantize(f, kind):
    before, after = f.pick(
        *(("int8", other) for other in ("int8", "uint8", "int16", "int32")),
        *(("int16", other) for other in ("int8", "int16", "int32")),
        ("uint8", "int8"),
    )
    x = f.input([3, 200], dtype=before)
    return f.add(kind, [x], f.activation([3, 200], 0.01 if after == "int32" else 4, after))


@case(["int8", "int16"])
def float_edges(f, kind):
    """A float input is rounded as TFLite does it, also on exact halves and after a reshape."""
    x = f.input([2, 3, 20], dtype="float32")
    flat = f.add("RESHAPE", [x, f.integers([6, 20])], f.like(x, [6, 20]))
    stored = f.add("QUANTIZE", [flat], f.activation([6, 20]))
    f.draw = lambda shape, _: np.float32(f.random.integers(-300, 300, shape) / 2 * f.scale(stored))
    y = f.add("RELU", [stored], f.activation([6, 20]))
    return [f.add("DEQUANTIZE", [each], f.like(x, [6, 20])) for each in (stored, y)]


@case(["int8"])
def float_function_inside(f, kind):
    x = _every_value(f, 3.0)
    real = f.add("DEQUANTIZE", [x], f.tensor([2, 128], "float32"))
    for function in f.pick(["EXP"], ["NEG", "SIN"], ["SQUARE", "SQRT"], ["FLOOR"], []):
        real = f.add(function, [real], f.like(real, [2, 128]))
    return f.add("QUANTIZE", [real], f.activation([2, 128]))


@case(NARROW, "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def comparison(f, kind):
    left, right, shape = _broadcast_shapes(f)
    return f.add(kind, [f.input(left, 0.2), f.input(right, 0.2)], f.tensor(shape, "bool"))


@case(ALL)
def select_v2(f, kind):
    left, right, shape = _broadcast_shapes(f)
    x, masks = f.input(shape), [f.input(each, dtype="bool") for each in (left, right)]
    both = f.add(f.pick("LOGICAL_AND", "LOGICAL_OR"), masks, f.tensor(shape, "bool"))
    condition = f.add("LOGICAL_NOT", [both], f.tensor(shape, "bool"))
    return f.add(kind, [condition, x, f.feed(f.like(x, right))], f.like(x, shape))


@case(["int8"])
def plain_integers(f, kind):
    x = f.feed(f.tensor([3, 5], f.pick("int8", "int16", "bool")))
    y = f.add("CAST", [x], f.tensor([3, 5], "int32"))
    for step in ("MUL", "SUB", "ADD"):
        y = f.add(step, [y, f.integers(f.sizes(5, 99))], f.like(y, [3, 5]), step.title())
    return f.add("CAST", [y], f.tensor([3, 5], f.pick("int8", "int16")))


@case(NARROW)
def cumsum(f, kind):
    shape, options = f.sizes(3), {"exclusive": f.pick(0, 1), "reverse": f.pick(0, 1)}
    inputs = [f.input(shape), f.integers(f.between(-3, 2))]
    return f.add(kind, inputs, f.activation(shape, 12), "Cumsum", **options)


@case(["int16"])
def subtraction_with_ties(f, kind):
    inputs = [f.input([50_000]), f.input([50_000], 1)]
    return f.add("SUB", inputs, f.activation([50_000], 8), "Sub")


@case(NARROW)
def add_n(f, kind):
    first = f.input(shape := f.sizes(3))
    others = [f.feed(f.like(first, shape)) for _ in range(f.between(1, 3))]
    return f.add(kind, [first, *others], f.activation(shape, 12))
