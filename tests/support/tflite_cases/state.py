"""Recurrent layers, variables and loops."""

import numpy as np

from tests.support.tflite_cases.base import ALL, NARROW, case, fused


@case(ALL)
def unidirectional_sequence_lstm(f, kind):
    steps, batch, depth, size = f.between(1, 6), f.pick(1, 1, 3), *f.sizes(2, 13)
    time_major = f.pick(False, True)
    outer = [steps, batch] if time_major else [batch, steps]
    x = f.input([*outer, depth])
    weights = [f.weights([size, n], n**-0.5) for n in [depth] * 4 + [size] * 4]
    biases = [f.bias(size, x, each) for each in weights[:4]]
    hidden = f.activation([batch, size], 1, isVariable=True)
    cell_type = "float32" if f.dtype == "float32" else "int16"
    cell = f.tensor([batch, size], cell_type, 2.0 ** f.between(-15, -9), isVariable=True)
    return f.add(
        kind,
        [x, *weights, -1, -1, -1, *biases, -1, -1, hidden, cell, -1, -1, -1, -1],
        f.like(hidden, [*outer, size]),
        "UnidirectionalSequenceLSTM",
        fusedActivationFunction=4,
        cellClip=f.pick(0.0, 10.0, 0.7),
        timeMajor=time_major,
    )


@case(NARROW)
def svdf(f, kind):
    batch, rank, (depth, units, memory) = f.pick(1, 1, 2), f.between(1, 3), f.sizes(3, 9)
    x, filters = f.input([batch, depth]), units * rank
    dtype = "float32" if f.dtype == "float32" else f.pick("int8", "int16")
    state = f.activation([batch, filters * memory], 16, dtype, isVariable=True)
    values = f.values([filters, memory], dtype)
    times = f.tensor(values.shape, dtype, 0.3 / np.abs(values.astype(float)).max(), data=values)
    inputs = [x, f.weights([filters, depth], 0.5), times, f.bias(units, state, times), state]
    return f.add(kind, inputs, f.activation([batch, units]), "SVDF", rank=rank, **fused(f))


@case(ALL)
def resource_variables(f, kind):
    """A window of the last rows, as in a streaming wake-word model."""
    rows, depth, given = f.between(2, 5), f.between(1, 9), f.pick(True, True, False)
    x = f.input([1, depth])
    grid = f.graph.tensors[x].quantization

    def handle():
        return f.add("VAR_HANDLE", [], f.tensor([], "resource"), "VarHandle", sharedName="rows")

    if given:
        f.subgraph()
        start = f.tensor([rows, depth], f.dtype, data=f.values([rows, depth]), quantization=grid)
        f.add("ASSIGN_VARIABLE", [handle(), start], [])
        f.graph = f.main
        f.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    old = f.add("READ_VARIABLE", [variable := handle()], f.like(x, [rows, depth]))
    joined = f.add("CONCATENATION", [old, x], f.like(x, [rows + 1, depth]), "Concatenation")
    inputs = [joined, f.integers([1, 0]), f.integers([-1, -1])]
    f.add("ASSIGN_VARIABLE", [variable, f.add("SLICE", inputs, f.like(x, [rows, depth]))], [])
    return joined


@case(["int8"])
def float_variable(f, kind):
    x, real = f.input([2, 5]), f.tensor([2, 5], "float32")
    variable = f.add("VAR_HANDLE", [], f.tensor([], "resource"), "VarHandle", sharedName="sum")
    old = f.add("QUANTIZE", [f.add("READ_VARIABLE", [variable], real)], f.activation([2, 5], 8))
    total = f.add("ADD", [x, old], f.activation([2, 5], 8), "Add")
    f.add("ASSIGN_VARIABLE", [variable, f.add("DEQUANTIZE", [total], f.like(real, [2, 5]))], [])
    return total


@case(ALL)
def counted_loop(f, kind):
    """A WHILE that runs three times, as Keras writes a recurrent layer that TFLite lacks."""
    x = f.input([2, 5])
    grid = f.graph.tensors[x].quantization

    def carried():
        return [f.tensor([], "int32"), f.tensor([2, 5], f.dtype, quantization=grid)]

    condition = f.subgraph()
    condition.inputs = carried()
    condition.outputs = [f.add("LESS", [condition.inputs[0], f.integers(3)], f.tensor([], "bool"))]
    body = f.subgraph()
    body.inputs, body.outputs = carried(), carried()
    f.add("ADD", [body.inputs[0], f.integers(1)], body.outputs[0], "Add")
    f.add("MUL", [body.inputs[1], f.constant([5], 1)], body.outputs[1], "Mul")
    f.graph = f.main
    options = {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    return f.add("WHILE", [f.integers(0), x], carried(), "While", **options)[1]
