"""Compiles small models for Ethos-U, and measures them against float."""

import copy
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from tosa.Op import Op
from tosa.TosaGraph import TosaGraph

import mcu_core as mcu
from mcu_core import ir
from tests.support.stages import distance, draw

U55, U65, U85 = "ethos-u55-128", "ethos-u65-256", "ethos-u85-256"
# Vela 5.2.0 on the official MLPerf Tiny .tflite files: estimated cycles, and bytes of SRAM.
TFLITE = {
    U55: {
        "ds_cnn": (89_900, 22_192),
        "resnet8": (201_747, 51_840),
        "mobilenet": (220_870, 74_480),
        "autoencoder": (201_184, 768),
    },
    U85: {
        "ds_cnn": (40_347, 16_000),
        "resnet8": (85_092, 49_152),
        "mobilenet": (117_653, 73_728),
        "autoencoder": (22_200, 768),
    },
}
# The most that the U55-128 may take with 4-bit weights.
FOUR_BIT_CYCLES = {"resnet8": 190_000, "autoencoder": 135_000}


def pipeline(model, *inputs, target=U55, count=32, **options):
    """An input is a shape or an `Input`."""
    samples = draw(inputs, count, 1)
    return mcu.Pipeline(model.eval(), samples[0], target, samples, options=options)


def partitions(build):
    return build.artifact("npu").details["npu"]["partitions"]


def tosa_counts(build):
    names = {code: name for name, code in vars(Op).items() if name.isupper()}
    blocks = [
        TosaGraph.GetRootAs(x).Regions(0).Blocks(0) for x in build.artifact("tosa").files.values()
    ]
    return Counter(names[x.Operators(i).Op()] for x in blocks for i in range(x.OperatorsLength()))


def side_by_side(ops):
    """One graph of independent operators, so that Vela starts only once."""
    renamed = []
    for index, op in enumerate(ops):
        new = {t: replace(t, name=f"{index}_{t.name}") for t in (*op.inputs, *op.outputs)}
        inputs, outputs = (tuple(map(new.get, side)) for side in (op.inputs, op.outputs))
        renamed.append(replace(op, name=f"op{index}", inputs=inputs, outputs=outputs))
    inputs = dict.fromkeys(t for op in renamed for t in op.inputs if t.data is None)
    return ir.Graph.of(renamed, list(inputs), [t for op in renamed for t in op.outputs])


def random_inputs(graph, seed=1):
    random = np.random.default_rng(seed)
    return [
        random.integers(*t.limits, t.shape, endpoint=True).astype(t.dtype) for t in graph.inputs
    ]


def assert_same_bytes(build, samples, simulators=("tosa", "npu", "qemu")):
    """Each simulator gives the reference's outputs, over the samples in order."""
    results = {}
    for name in ("reference", *simulators):
        with build.runner(name) as runner:
            results[name] = [np.asarray(y) for x in samples for y in tree_leaves(runner.run(*x))]
        np.testing.assert_equal(results[name], results["reference"], err_msg=name)


def errors(build, model, samples, simulator="tosa"):
    """For each output, the relative distance from float, or the share of integers that differ."""
    model = copy.deepcopy(model)
    with build.runner(simulator) as runner, torch.no_grad():
        got = [tree_leaves(runner.run(*sample)) for sample in samples]
        wanted = [[x.clone() for x in tree_leaves(model(*sample))] for sample in samples]
    columns = (map(torch.stack, zip(*rows, strict=True)) for rows in (got, wanted))
    return [
        float(distance(a, b) if b.is_floating_point() else (a != b).float().mean())
        for a, b in zip(*columns, strict=True)
    ]


def worst_error(compiled, simulator="tosa"):
    """On the first calibration samples, which no range clips."""
    specs = compiled.prepared.signature.inputs
    samples = [
        [torch.tensor(spec.to_logical(x)) for spec, x in zip(specs, sample, strict=True)]
        for sample in compiled.calibration[:8]
    ]
    return max(errors(compiled.build, compiled.model, samples, simulator))


def _unit(channels, out, kernel=1, stride=1, groups=1, linear=False):
    conv = nn.Conv2d(channels, out, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out), nn.Identity() if linear else nn.ReLU6())


class _InvertedResidual(nn.Module):
    def __init__(self, channels, out, stride, expansion):
        super().__init__()
        hidden = channels * expansion
        self.body = nn.Sequential(
            _unit(channels, hidden) if expansion > 1 else nn.Identity(),
            _unit(hidden, hidden, 3, stride, hidden),
            _unit(hidden, out, linear=True),
        )
        self.residual = stride == 1 and channels == out

    def forward(self, x):
        return x + self.body(x) if self.residual else self.body(x)


def mobilenet_v2(stages, last=1280, classes=1000):
    """`stages` holds (expansion, channels, blocks, stride)."""
    layers, channels = [_unit(3, 32, 3, 2)], 32
    for expansion, out, blocks, stride in stages:
        for index in range(blocks):
            layers.append(_InvertedResidual(channels, out, 1 if index else stride, expansion))
            channels = out
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(last, classes)]
    return nn.Sequential(*layers, _unit(channels, last), *head)
