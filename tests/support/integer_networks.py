"""Integer graphs written layer by layer, for testing passes without the quantizer."""

import dataclasses

import numpy as np

from mcu_core import ir


class Network:
    """Methods take and return NHWC tensors. `window` arguments apply along the height."""

    def __init__(self, seed, shape):
        self.rng = np.random.default_rng(seed)
        self.ops = []
        self.input = ir.Tensor("x", shape, zero_point=self.between(-20, 20))

    @staticmethod
    def values(tensor, seed):
        return np.random.default_rng(seed).integers(-128, 128, tensor.shape, np.int8)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def emit(self, kind, inputs, shape, zero_point=None, **fields):
        zero = inputs[0].zero_point if zero_point is None else zero_point
        y = ir.Tensor(f"{kind.kind}{len(self.ops)}", tuple(shape), zero_point=zero)
        self.ops.append(kind(name=y.name, inputs=tuple(inputs), outputs=(y,), **fields))
        return y

    def graph(self, *outputs):
        live, ops = set(outputs), []
        for op in reversed(self.ops):
            if op.output in live:
                ops.insert(0, op)
                live.update(op.inputs)
        graph = ir.Graph.of(ops, [self.input], outputs)
        graph.verify()
        return graph

    def _slide(self, kind, x, channels, size, stride, padding, dilation, **fields):
        sides = padding if isinstance(padding, tuple) else (padding, padding)
        window = ir.Window((size, 1), (stride, 1), (*sides, 0, 0), (dilation, 1))
        shape = (1, *window.output_size(*x.shape[1:3]), channels)
        return self.emit(kind, [x], shape, window=window, **fields)

    def _filters(self, shape, channels):
        weights = self.rng.integers(-127, 128, shape).astype(np.int8)
        factors = self.rng.uniform(0.6, 1.4, channels) / 80 / np.sqrt(weights.size / channels)
        bias = self.rng.integers(-3000, 3000, channels).astype(np.int32)
        zero_point = self.between(-20, 20)
        return {
            "weights": weights,
            "bias": bias,
            "rescale": ir.Rescale.of(factors),
            "zero_point": zero_point,
        }

    def conv(
        self,
        x,
        channels,
        size=1,
        stride=1,
        padding=0,
        dilation=1,
        dead=(),
        dead_value=None,
        unread=(),
    ):
        fields = self._filters((channels, size, 1, x.shape[-1]), channels)
        fields["weights"][list(dead)] = fields["weights"][..., list(unread)] = 0
        if dead_value is not None:
            fields["bias"][list(dead)] = dead_value / fields["rescale"].factor[list(dead)]
        return self._slide(ir.Conv2d, x, channels, size, stride, padding, dilation, **fields)

    def depthwise(self, x, size=1, stride=1, padding=0, dilation=1):
        fields = self._filters((size, 1, x.shape[-1]), x.shape[-1])
        geometry = (size, stride, padding, dilation)
        return self._slide(ir.DepthwiseConv2d, x, x.shape[-1], *geometry, **fields)

    def pool(self, x, size=2, stride=1, padding=0, kind=ir.MaxPool):
        return self._slide(kind, x, x.shape[-1], size, stride, padding, 1)

    def add(self, left, right):
        halves = (ir.Rescale.of(0.5), ir.Rescale.of(0.4))
        fields = {"input_rescales": halves, "rescale": ir.Rescale.of(1.5 / 2**20)}
        return self.emit(ir.Add, [left, right], left.shape, **fields)

    def concat(self, parts, axis):
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.emit(ir.Concat, parts, shape, axis=axis)

    def pad(self, x, axis, before, after):
        widths = [tuple(n * (index == axis) for index in range(4)) for n in (before, after)]
        shape = np.sum([x.shape, *widths], 0).tolist()
        value = self.rng.choice([x.zero_point, 7]).item()
        return self.emit(ir.Pad, [x], shape, before=widths[0], after=widths[1], value=value)

    def slice(self, x, axis, start, count, step=1):
        starts, steps, shape = [0] * 4, [1] * 4, list(x.shape)
        starts[axis], steps[axis], shape[axis] = start, step, count
        return self.emit(ir.Slice, [x], shape, starts=tuple(starts), steps=tuple(steps))

    def head(self, x, pruned):
        """A mean, the last row or a flatten, and then a linear layer."""
        _, height, width, channels = x.shape
        style = self.between(0, 3)
        if style == 0:
            x = self.pool(x, height, kind=ir.AvgPool)
        elif style == 1:
            x = self.emit(ir.Reshape, [x], (1, height * width, channels))
            x = self.emit(ir.ReduceSum, [x], (1, channels), rescale=ir.Rescale.of(1 / x.shape[1]))
        elif style == 2:
            x = self.slice(x, 1, height - 1, 1)
        x = self.emit(ir.Reshape, [x], (1, x.size))
        fields = self._filters((6, x.size), 6)
        if pruned:
            fields["weights"].reshape(6, -1, channels)[..., self._some(channels)] = 0
        return self.emit(ir.Linear, [x], (1, 6), **fields)

    def _some(self, count):
        return np.flatnonzero(self.rng.random(count) < 0.4)

    def _random_layer(self, x, pruned):
        _, height, _, channels = x.shape
        size = self.between(1, min(3, height))
        dilation = self.between(1, 3) if height > 8 else 1
        extent = (size - 1) * dilation
        padding = [(0, 0), (0, 0), (extent, 0), (extent // 2, extent - extent // 2)][
            self.between(0, 3)
        ]
        stride = 2 if height > 12 and self.between(0, 4) == 0 else 1

        def conv(count, *geometry):
            dead = {"dead": self._some(count), "unread": self._some(channels)} if pruned else {}
            return self.conv(x, count, *geometry, **dead)

        def turned():
            swap = {"permutation": (0, 2, 1, 3)}
            across = self.emit(ir.Transpose, [x], (1, x.shape[2], height, channels), **swap)
            return self.emit(ir.Transpose, [self.conv(across, channels)], x.shape, **swap)

        def upsampled():
            rows = self.slice(
                self.emit(ir.Reshape, [x], (1, height, 1, x.size // height)), 2, 0, 2, 0
            )
            return self.emit(ir.Reshape, [rows], (1, 2 * height, *x.shape[2:]))

        def reflected():
            picks = np.array([1, *range(height), height - 2], np.int32) % height
            indices = ir.Tensor(f"picks{len(self.ops)}", picks.shape, "int32", data=picks)
            return self.emit(ir.Gather, [x, indices], (1, height + 2, *x.shape[2:]), axis=1)

        def with_positions():
            table = dataclasses.replace(x, name=f"table{len(self.ops)}", data=self.values(x, 0))
            return self.add(x, table)

        table = self.rng.integers(-128, 128, 256).astype(np.int8)
        layers = [
            *[lambda: conv(self.between(3, 12), size, stride, padding, dilation)] * 4,
            lambda: self.depthwise(x, size, stride, padding, dilation),
            lambda: self.pool(x, size, stride, size // 2, [ir.MaxPool, ir.AvgPool][height % 2]),
            lambda: self.add(x, conv(channels, size, 1, (extent, 0), dilation)),
            lambda: self.concat([conv(5), x, conv(4)], 3),
            lambda: self.concat([self.slice(x, 1, size - 1, size, -1), x], 1),
            lambda: self.pad(x, self.rng.choice([1, 3]), self.between(0, 3), self.between(0, 3)),
            lambda: self.slice(x, 3, channels // 3, channels - channels // 2),
            lambda: self.slice(x, 1, height // 5, (height - height // 5) // stride, stride),
            lambda: self.emit(ir.Lookup, [x], x.shape, table=table),
            *(turned, upsampled, reflected, with_positions),
        ]
        return layers[self.between(0, len(layers) - 1)]()

    @classmethod
    def random(cls, seed, shape, pruned=False):
        """A few random layers along the height. Some graphs also give their last image."""
        net = cls(seed, shape)
        x = net.input
        for _ in range(net.between(2, 6)):
            x = net._random_layer(x, pruned)
        return net.graph(net.head(x, pruned), *([x] if seed % 5 == 0 else []))
