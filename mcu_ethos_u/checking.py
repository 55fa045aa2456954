"""Checks a lowered program: its TOSA against the quantized graph, and Vela's work against that."""

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch.fx import GraphModule

from mcu_core.base.arrays import Array, Calibration
from mcu_core.base.errors import SimulationError
from mcu_core.model.memory_format import TensorSpec
from mcu_core.model.targets import Target
from mcu_core.runtime.build import Build
from mcu_core.stages.backend import Program
from mcu_core.stages.programs import QuantizedProgram, TorchProgram
from mcu_core.stages.registry import registry
from mcu_ethos_u.delegated import DelegatedProgram
from mcu_ethos_u.errors import RefusalError
from mcu_ethos_u.serialize import serialize
from mcu_ethos_u.upstream.quantizing import DEQUANTIZE, QUANTIZE

_QUICK_SAMPLES = 2


class Reference:
    """Integer arithmetic rounds some values the other way, and later layers amplify that.

    So an output may differ by a few times the rounding noise of the quantized graph itself. A
    wrong layout, order, scale or padding is far beyond it.
    """

    def __init__(self, program: QuantizedProgram, target: Target) -> None:
        self._target = target
        self._program = program
        self._samples: Calibration = getattr(program, "samples", ())

    def check(self, lowered: DelegatedProgram) -> None:
        """A few samples are enough to pass. Only all of them together can fail."""
        if not self._samples:
            return None
        step, results = lowered.start(), []
        for count, sample in enumerate(self._samples, 1):
            results.append(step(sample))
            if count >= min(_QUICK_SAMPLES, len(self._samples)):
                wrong = [
                    x.name
                    for i, x in enumerate(lowered.outputs)
                    if not self._agrees(results, i, x.scale)
                ]
                if not wrong:
                    return self._check_streams(lowered, results)
        raise RefusalError(f"lowered for the NPU, it changes the output '{wrong[0]}'")

    def _check_streams(self, lowered: DelegatedProgram, results: Sequence[list[Array]]) -> None:
        """The command streams must give the bytes that their TOSA does."""
        if not lowered.partitions or "npu" not in registry().simulators:
            return
        signature, artifacts = self._program.signature, tuple(serialize(lowered))
        build = Build("model", "ethos-u", self._target, {}, signature, artifacts)

        def run(simulator: str) -> list[Array]:
            outputs: list[Array] = []
            with build.runner(simulator) as session:
                for sample in self._samples[: len(results)]:
                    stored = session.run_stored(
                        list(map(TensorSpec.encode, lowered.inputs, sample))
                    )
                    outputs += map(TensorSpec.decode, lowered.outputs, stored)
            return outputs

        try:
            found, wanted = run("npu"), [x for outputs in results for x in outputs]
            # CPU operators of the saved file may round otherwise than those of the graph.
            right = _same(found, wanted) or _same(found, run("tosa"))
        except SimulationError as error:
            raise RefusalError(f"it fails in simulation: {str(error).split('. ')[0]}") from error
        if not right:
            raise RefusalError("Vela's command stream for it gives other values than its TOSA")

    def _agrees(self, results: Sequence[list[Array]], index: int, scale: float | None) -> bool:
        def column(runs: Sequence[list[Array]]) -> Array:
            return np.nan_to_num(np.array([run[index] for run in runs[: len(results)]], float))

        got, wanted = column(results), column(self._rounded)
        if results[0][index].dtype.kind != "f":  # near ties may tip
            return bool(np.mean(got != wanted) <= 0.5)
        error, floor = _rms(got - wanted), (scale or 0.0) + 0.01 * _rms(wanted)
        return error <= floor or error <= floor + 3 * _rms(wanted - column(self._unrounded))

    @cached_property
    def _rounded(self) -> list[list[Array]]:
        return self._run(self._program)

    @cached_property
    def _unrounded(self) -> list[list[Array]]:
        """The results if activations saturated as they do, but were not rounded."""
        module = GraphModule(self._program.module, copy.deepcopy(self._program.module.graph))
        for node in module.graph.find_nodes(op="call_function", target=QUANTIZE):
            x, scale, zero_point, low, high, _ = node.args
            if all(user.target == DEQUANTIZE for user in node.users):
                node.target = torch.clamp
                node.args = (x, scale * (low - zero_point), scale * (high - zero_point))
                for user in list(node.users):
                    user.replace_all_uses_with(node)
                    module.graph.erase_node(user)
        module.recompile()
        return self._run(TorchProgram(module, self._program.signature, self._program.states))

    def _run(self, program: Program) -> list[list[Array]]:
        return list(map(program.start(), self._samples))


def _same(found: Sequence[Array], wanted: Sequence[Array]) -> bool:
    return all(a.tobytes() == b.tobytes() for a, b in zip(found, wanted, strict=True))


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
