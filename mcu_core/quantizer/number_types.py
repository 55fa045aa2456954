"""Which operators can read and write int16."""

import math

import numpy as np
from torch.fx import Node

from mcu_core.fx.builder import arguments_of, is_float, name_of, shape_of
from mcu_core.fx.structure import JOINING, RECURRENT, SELECTING, WEIGHTED, Chain, Structure
from mcu_core.ir.grids import Range, fill_undefined
from mcu_core.quantizer.ranges import evaluate
from mcu_core.stages.registry import registry

# These take about twice as long on int16, so each reads an int8 copy unless it is chosen not to.
COSTLY = WEIGHTED | {"matmul", "avg_pool2d", "softmax"}
# Their results span some 90 dB.
SPECTRA = frozenset({"mcuflow::stft"})

TRANSFORMS = SPECTRA | {"mcuflow::spectrogram"}
_PASSING_SOUND = SELECTING | {"cat", "add", "sub", "mul", "addcmul", "chain"}
_READING = SELECTING | JOINING | COSTLY | {"add", "sub", "mul", "addcmul", "chain", "output"}
_WRITING = _READING | {"sum", "mean", "placeholder", "get_attr", "log_softmax", "_to_copy"}
_LONGEST_WIDE_SUM = 1 << 15
# The int16 softmax gives each value at least 1 / 32768 of the largest, which adds up in long rows.
_LONGEST_WIDE_SOFTMAX = 512
# Operators on floats that may make a function jump.
_STEPPING = frozenset(
    {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "frac", "remainder", "fmod"}
    | {"floor_divide", "div", "threshold", "hardshrink", "heaviside"}
)


def can_read_wide(structure: Structure, reader: Node, source: Node) -> bool:
    kind, layer = structure.kind(reader), structure.producer(reader)
    if kind in RECURRENT:
        return source is not layer.args[0]
    if kind in ("sum", "mean", "avg_pool2d"):
        return math.prod(shape_of(source)) <= _LONGEST_WIDE_SUM * math.prod(shape_of(layer))
    if kind == "softmax":
        return shape_of(source)[int(arguments_of(layer)[1])] <= _LONGEST_WIDE_SOFTMAX
    lowering = registry().lowerings().get(kind)
    return kind in _READING | {"argmax"} or (lowering is not None and lowering.reads_int16)


def can_write_wide(structure: Structure, node: Node) -> bool:
    kind = structure.kind(node)
    if kind in RECURRENT:
        return bool(node.args[1])  # the last states, and not the sequence
    if kind == "avg_pool2d":
        return can_read_wide(structure, node, structure.sources(node)[0])
    lowering = registry().lowerings().get(kind)
    return kind in _WRITING or (lowering is not None and lowering.writes_int16)


def prefers_wide(structure: Structure, reader: Node) -> bool:
    lowering = registry().lowerings().get(structure.kind(reader))
    return lowering is not None and lowering.prefers_int16


def samples_of_transforms(structure: Structure) -> list[Node]:
    """Sound on its way to an FFT, through padding, gains, pre-emphasis and the like."""
    samples: dict[Node, None] = {}
    for node in reversed(structure.stored):
        kind = structure.kind(node)
        if kind in TRANSFORMS or (node in samples and kind in _PASSING_SOUND):
            sources = structure.sources(node)
            samples |= dict.fromkeys(x for x in sources if structure.kind(x) not in COSTLY)
    return list(samples)


def jumps(chain: Chain, values: Range) -> bool:
    """Whether the function has a step, which a table for int16 would blur by interpolating."""
    if not is_float(chain.members[-1]):
        return True
    if all(is_float(node) and name_of(node) not in _STEPPING for node in chain.members):
        return False

    def largest_change(low: float, high: float) -> tuple[float, float, float]:
        points = np.linspace(low, high, 1025)
        changes = np.abs(np.diff(np.nan_to_num(fill_undefined(evaluate(chain, points)))))
        at = int(changes.argmax())
        return float(changes[at]), points[at], points[at + 1]

    # A step stays as high under a magnifying glass, and a slope does not.
    change, low, high = largest_change(*values)
    return largest_change(low, high)[0] > 0.4 * change > 0
