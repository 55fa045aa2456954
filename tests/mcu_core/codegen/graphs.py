"""Integer graphs for the tests of C generation, by hand and at random."""

import dataclasses
import math
import random
import re

import numpy as np

from mcu_core import ir
from mcu_core.base.origin import Origin
from mcu_core.codegen.options import CodegenOptions
from mcu_core.codegen.selection import Selector
from mcu_core.codegen.serialize import serialize_c
from mcu_core.model.targets import Target
from mcu_core.stages.context import Context
from mcu_core.stages.kernels import KernelContext

PLAIN = Target("plain", "A core without tuned kernels", "plain", "none")
SAME = (1, 1, 1, 1)
_BY_ROWS = (*["conv", "add"] * 3, "depthwise", "pool", "linear", "lookup", "broadcast", "concat")
_OTHERS = ("concat", "concat", "slice", "slice", "reshape", "transpose", "pad")


def selector(libraries=(), optimize="speed"):
    return Selector(libraries, KernelContext(PLAIN, "model_", optimize))


def bundle(graph, name="model", libraries=(), target=PLAIN, requires=(), **options):
    context = Context(target, CodegenOptions(**options), name, tuple(libraries))
    return serialize_c(graph, context, requires)


def least_in(refusal):
    """The budget that a refusal says would do."""
    return int(re.search(r"takes ([\d,]+) bytes", str(refusal))[1].replace(",", ""))


class Net:
    """Builds a graph whose values stay spread over int8, so that a wrong byte shows."""

    def __init__(self, seed=0):
        self.arrays = np.random.default_rng(seed)
        self.ops, self.inputs, self.states = [], [], []
        self.count = 0

    def tensor(self, shape, dtype="int8", zero_point=None, data=None):
        self.count += 1
        if zero_point is None:
            zero_point = int(self.arrays.integers(-9, 10)) if dtype == "int8" else 0
        return ir.Tensor(f"t{self.count}", tuple(map(int, shape)), dtype, 1.0, zero_point, data)

    def values(self, shape):
        return self.arrays.integers(-127, 128, shape).astype(np.int8)

    def input(self, *shape, dtype="int8"):
        self.inputs.append(self.tensor(shape, dtype))
        return self.inputs[-1]

    def constant(self, *shape):
        return self.tensor(shape, data=self.values(shape))

    def keep(self, read, write):
        self.states.append(ir.State(read, write, self.values(read.shape)))

    def op(self, kind, inputs, output, **fields):
        name = f"{kind.kind}{len(self.ops)}"
        origin = Origin(name, (f"body.{len(self.ops)}",))
        self.ops.append(
            kind(name=name, inputs=tuple(inputs), outputs=(output,), origin=origin, **fields)
        )
        return output

    def moved(self, kind, inputs, shape, **fields):
        output = self.tensor(shape, inputs[0].dtype, inputs[0].zero_point)
        return self.op(kind, inputs, output, **fields)

    def weighted(self, kind, x, shape, weights, **fields):
        weights, channels = self.values(weights), shape[-1]
        factors = self.arrays.uniform(0.9, 1.3, channels) / 73 / math.sqrt(weights.size / channels)
        bias = self.arrays.integers(-500, 500, channels).astype(np.int32)
        fields |= {"weights": weights, "bias": bias, "rescale": ir.Rescale.of(factors)}
        return self.op(kind, [x], self.tensor(shape), **fields)

    def conv(self, x, channels, size=(3, 3), stride=(1, 1), padding=SAME, dilation=(1, 1)):
        window = ir.Window(size, stride, padding, dilation)
        shape = (x.shape[0], *window.output_size(*x.shape[1:3]), channels or x.shape[3])
        if channels is None:
            return self.weighted(ir.DepthwiseConv2d, x, shape, (*size, shape[3]), window=window)
        return self.weighted(ir.Conv2d, x, shape, (channels, *size, x.shape[3]), window=window)

    def pointwise(self, x, channels):
        return self.conv(x, channels, (1, 1), padding=(0, 0, 0, 0))

    def linear(self, x, features):
        return self.weighted(ir.Linear, x, (*x.shape[:-1], features), (features, x.shape[-1]))

    def pool(self, x, window, kind=ir.MaxPool):
        shape = (x.shape[0], *window.output_size(*x.shape[1:3]), x.shape[3])
        return self.moved(kind, [x], shape, window=window)

    def add(self, x, y):
        output = self.tensor(np.broadcast_shapes(x.shape, y.shape))
        halves = (ir.Rescale.of(0.5), ir.Rescale.of(0.3))
        rescale = ir.Rescale.of(1.7 / 2**20)
        return self.op(ir.Add, [x, y], output, input_rescales=halves, rescale=rescale)

    def lookup(self, x):
        table = (self.arrays.permutation(256) - 128).astype(np.int8)
        return self.op(ir.Lookup, [x], self.tensor(x.shape), table=table)

    def reshape(self, x, *shape):
        return self.moved(ir.Reshape, [x], shape)

    def slice(self, x, axis, start, end):
        shape, starts = list(x.shape), [0] * len(x.shape)
        shape[axis], starts[axis] = end - start, start
        return self.moved(ir.Slice, [x], shape, starts=tuple(starts), steps=(1,) * len(shape))

    def concat(self, parts, axis):
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.moved(ir.Concat, parts, shape, axis=axis)

    def graph(self, *outputs):
        graph = ir.Graph.of(self.ops, self.inputs, outputs)
        graph = dataclasses.replace(graph, states=tuple(self.states))
        graph.verify()
        return graph


def chain(layers, shape=(1, 25, 5, 64)):
    """Depthwise and pointwise layers of one size."""
    net = Net()
    x = net.input(*shape)
    for index in range(layers):
        x = net.pointwise(x, shape[3]) if index % 2 else net.conv(x, None)
    return net.graph(x)


def bottlenecks(blocks=1, shape=(1, 32, 32, 8), expansion=6):
    """Inverted residual blocks, whose inner tensors are the large ones."""
    net = Net()
    x = net.input(*shape)
    for _ in range(blocks):
        wide = net.conv(net.pointwise(x, shape[3] * expansion), None)
        x = net.add(x, net.pointwise(wide, shape[3]))
    return net.graph(x)


def small_cnn(seed=0):
    """With a state, two inputs and two outputs."""
    net = Net(seed)
    x, extra, memory = net.input(1, 8, 8, 3), net.input(1, 6), net.tensor((1, 6))
    x = net.conv(x, 8)
    x = net.pool(net.add(net.conv(net.conv(x, None), 8), x), ir.Window((2, 2), (2, 2)))
    scores = net.add(net.add(net.linear(net.reshape(x, 1, 128), 6), extra), memory)
    net.keep(memory, scores)
    shares = net.op(ir.Softmax, [scores], net.tensor((1, 6)), **ir.Softmax.parameters(0.05))
    return net.graph(shares, scores)


def random_graph(seed):
    """Branches, views, states and outputs in any arrangement, over rank-4 tensors."""
    net, draw = Net(seed), random.Random(seed)
    shape = (
        draw.choice((1, 1, 1, 1, 2)),
        draw.choice((1, 5, 8, 12, 17)),
        draw.choice((3, 6, 8, 13)),
        draw.choice((1, 3, 4, 8)),
    )
    known = [net.input(*shape) for _ in range(draw.choice((1, 1, 2)))]
    reads = [net.tensor(shape) for _ in range(draw.choice((0, 0, 1, 2, 3)))]
    known = [*reads, *([net.constant(*shape)] if draw.random() < 0.2 else []), *known]
    branching = draw.choice((0, 0.15, 0.5))
    # Every third is wide only in the middle, and of layers that can run in bands.
    tapered = seed % 3 == 0
    if tapered:
        known.append(net.conv(known[-1], draw.choice((13, 16))))
    for _ in range(draw.randint(1, 5 if tapered else 14)):
        x = draw.choice(known) if draw.random() < branching else known[-1]
        kind = draw.choice(_BY_ROWS if tapered else _BY_ROWS + _OTHERS)
        axis = 3 if tapered else draw.choice((0, 1, 1, 1, 2, 3))
        known.append(_random_layer(net, draw, kind, axis, x, known))
    if tapered:
        known.append(net.pointwise(known[-1], shape[3]))
        if known[-1].shape == shape:
            known.append(net.add(known[-1], net.inputs[-1]))
    for read in reads:
        net.keep(read, draw.choice([t for t in known if t.size == read.size]))
    extra = [draw.choice(known) for _ in range(draw.choice((0, 0, 0, 1, 3)))]
    return net.graph(known[-1], *extra)


def _random_layer(net, draw, kind, axis, x, known):
    if x.size > 6000:
        kind, axis = "slice", int(np.argmax(x.shape))
    if kind in ("conv", "depthwise", "pool"):
        size = draw.choice(((1, 1), (3, 3), (3, 3), (2, 2), (1, 5), (4, 3)))
        stride = draw.choice(((1, 1), (1, 1), (1, 1), (2, 2), (3, 1)))
        dilation = (1, 1) if kind == "pool" else draw.choice(((1, 1), (1, 1), (2, 2)))
        extents = ir.Window(size, dilation=dilation).extent
        padding = tuple(side for e in extents for side in ((e - 1) // 2, e // 2))
        if draw.random() < 0.3 and all(np.greater_equal(x.shape[1:3], extents)):
            padding = (0, 0, 0, 0)
        if kind == "pool":
            window = ir.Window(size, stride, padding)
            return net.pool(x, window, draw.choice((ir.MaxPool, ir.AvgPool)))
        channels = draw.choice((x.shape[3], x.shape[3], 3, 4, 16)) if kind == "conv" else None
        return net.conv(x, channels, size, stride, padding, dilation)
    if kind == "add":
        pair = [x, draw.choice([t for t in known if t.shape == x.shape])]
        return net.add(*draw.sample(pair, 2))
    if kind == "broadcast":
        return net.add(x, net.constant(*(draw.choice((1, size)) for size in x.shape)))
    if kind == "concat":
        others = [t for t in known if (np.delete(t.shape, axis) == np.delete(x.shape, axis)).all()]
        parts = [x, *draw.choices(others, k=draw.randint(1, 2))]
        return net.concat(draw.sample(parts, len(parts)), axis)
    if kind == "slice":
        start = draw.randrange(x.shape[axis])
        return net.slice(x, axis, start, draw.randint(start + 1, x.shape[axis]))
    if kind == "linear":
        return net.linear(x, draw.choice((2, 4, 7, 20)))
    if kind == "lookup":
        return net.lookup(x)
    if kind == "pad":
        before, after = ((0, *(draw.randint(0, 2) for _ in range(3))) for _ in range(2))
        shape = np.sum([x.shape, before, after], axis=0)
        return net.moved(ir.Pad, [x], shape, before=before, after=after, value=5)
    order = (0, *draw.sample((1, 2, 3), 3))
    shape = [x.shape[index] for index in order]
    if kind == "reshape":
        return net.reshape(x, *shape)
    return net.moved(ir.Transpose, [x], shape, permutation=order)
