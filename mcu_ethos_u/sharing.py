"""Keeps a concatenation's coarse scale away from tensors that other operators read too.

The NPU only moves the parts of a concatenation, so ExecuTorch gives them all one scale.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from mcu_core.base.arrays import Calibration
from mcu_core.fx.builder import aten, is_float, name_of, rank_of, set_source
from mcu_core.stages.programs import FloatProgram
from mcu_ethos_u.ranges import SELECTING

# Losing more than two bits is worth a pass over the tensor.
_TOO_COARSE = 4.0


class _Peaks(Interpreter):
    """Records the largest finite magnitude of each tensor."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.peaks: dict[Node, float] = defaultdict(float)

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        if isinstance(value, Tensor) and value.is_floating_point():
            self.peaks[n] = max(self.peaks[n], float(value.nan_to_num(0, 0, 0).abs().max()))
        return value


def separate_scales(program: FloatProgram, samples: Calibration) -> None:
    """Multiplies such parts by one, which gives the copy a scale of its own."""
    module = program.module
    joins = list(
        filter(is_float, module.graph.find_nodes(op="call_function", target=aten.cat.default))
    )
    if not joins:
        return
    peaks = _measure(program, samples)
    states = set(module.graph.find_nodes(op="placeholder")[len(program.signature.inputs) :])
    for join in joins:
        groups = {part: _sharing_a_scale(part) for part in join.all_input_nodes}
        widest = max(peaks[node] for group in groups.values() for node in group)
        for part, group in groups.items():
            read_elsewhere = any(set(node.users) - group - {join} for node in group)
            narrow = 0 < _TOO_COARSE * max(peaks[node] for node in group) < widest
            if read_elsewhere and narrow and not group & states:
                copy = _rescaled_copy(module, part, join)
                peaks[copy] = peaks[part]
                join.replace_input_with(part, copy)
    module.recompile()


def _measure(program: FloatProgram, samples: Calibration) -> dict[Node, float]:
    interpreter = _Peaks(program.module)
    states = [torch.tensor(state.initial) for state in program.states]
    for sample in samples:
        try:
            with torch.no_grad():
                results = interpreter.run(*map(torch.tensor, sample), *states)
        except (IndexError, RuntimeError):
            break  # calibration names the bad sample
        states = results[len(program.signature.outputs) :]
    return interpreter.peaks


def _sharing_a_scale(last: Node) -> set[Node]:
    """A tensor, and those from which it is only moved or selected."""
    group, pending = {last}, [last]
    while pending:
        node = pending.pop()
        if name_of(node) in SELECTING | {"clamp", "constant_pad_nd"}:
            pending += set(node.all_input_nodes) - group
            group.update(node.all_input_nodes)
    return group


def _rescaled_copy(module: GraphModule, part: Node, join: Node) -> Node:
    name, shape = f"one_{join.name}_{part.name}", (1,) * rank_of(part)
    module.register_buffer(name, torch.ones(shape))
    with module.graph.inserting_before(join):
        one = module.graph.get_attr(name)
        copy = module.graph.call_function(aten.mul.Tensor, (part, one))
    one.meta["val"] = part.meta["val"].new_empty(shape)
    copy.meta.update(val=part.meta["val"], custom=join.meta["custom"])
    set_source(copy, "")
    return copy
