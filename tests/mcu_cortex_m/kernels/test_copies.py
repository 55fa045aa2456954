"""The copies that a memory plan adds, such as to store a state, on the tuned libraries."""

from dataclasses import replace

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.codegen.layout import BundleLayout
from mcu_core.compiler.pipeline import build_graph
from mcu_core.testing.kernels import PortableKernels, check_graph, check_kernels
from tests.mcu_core.codegen.graphs import random_graph

CORES = ["cortex-m55", "cortex-m4"]


def delay_lines(sizes):
    """Each state takes a function of one input, and the next call gives that out."""
    ops, inputs, outputs, states = [], [], [], []
    table = np.arange(127, -129, -1, dtype=np.int8)
    for size in sizes:
        x, y, old, new = (ir.Tensor(f"{role}{size}", (size,)) for role in ("x", "y", "old", "new"))
        ops += [
            ir.Lookup(name=b.name, inputs=(a,), outputs=(b,), table=table)
            for a, b in ((old, y), (x, new))
        ]
        inputs.append(x)
        outputs.append(y)
        states.append(ir.State(old, new, np.zeros(size, np.int8)))
    return replace(ir.Graph.of(ops, inputs, outputs), states=tuple(states))


@pytest.mark.parametrize(("target", "tuned"), [("cortex-m55", 9), ("cortex-m4", 4)])
def test_states_of_every_awkward_size_are_stored(target, tuned, qemu):
    graph = delay_lines((1, 15, 16, 17, 28, 32, 36, 64, 1020))
    layers = BundleLayout.of(build_graph(graph, target).artifact("c")).layers
    assert sum(x.operator == "store" and x.library != "portable" for x in layers) == tuned
    check_graph(graph, target)


@pytest.mark.slow
@pytest.mark.parametrize("target", CORES)
@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(target, seed, qemu):
    check_graph(random_graph(seed), target)


@pytest.mark.parametrize("target", CORES)
def test_a_pad_fills_with_every_byte_of_its_value(target, qemu):
    ops = []
    for dtype, value in (("uint8", 201), ("int8", -3), ("int16", -259), ("int32", -(2**24) - 258)):
        x, y = ir.Tensor("x", (2, 3), dtype), ir.Tensor("y", (4, 15), dtype)
        widths = {"before": (1, 1), "after": (1, 11)}
        ops.append(ir.Pad(name="op", inputs=(x,), outputs=(y,), value=value, **widths))
    assert check_kernels(ops, target).checked == len(ops)
    assert check_kernels(ops, target, PortableKernels()).checked == len(ops)
