"""The Passes stage: partitions the graph, and compiles each partition through TOSA and Vela."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.base.errors import McuError, ModelError
from mcu_core.base.origin import read_origin
from mcu_core.stages.context import Context
from mcu_core.stages.programs import QuantizedProgram
from mcu_ethos_u.boundary import make_deployable
from mcu_ethos_u.checking import Reference
from mcu_ethos_u.delegated import DelegatedProgram, Partition
from mcu_ethos_u.errors import RefusalError, summary
from mcu_ethos_u.fallbacks import is_conversion, list_fallbacks
from mcu_ethos_u.marks import read_user_operator
from mcu_ethos_u.tosa_graph import Tosa
from mcu_ethos_u.upstream import partitioning
from mcu_ethos_u.upstream.exporting import export_to_edge
from mcu_ethos_u.upstream.to_tosa import to_tosa
from mcu_ethos_u.vela import Vela, VelaResult


def lower(program: QuantizedProgram, context: Context) -> DelegatedProgram:
    """Whatever cannot be compiled, or comes out wrong, is found and left to the CPU."""
    lowering = _Lowering(program, context)
    refused: dict[str, str] = {}
    while True:
        try:
            return lowering.attempt(refused)
        except RefusalError as refusal:
            if not refused:
                lowering.vela.check_settings()
            refused |= lowering.blame(refused, refusal)


class _Lowering:
    def __init__(self, program: QuantizedProgram, context: Context) -> None:
        self.vela = Vela.configure(context.target, context.options)
        self.deployable = make_deployable(program, context.options.io == "int8")
        self.edge = export_to_edge(self.deployable.module, self.deployable.examples)
        self.reference = Reference(program, context.target)
        self._compiled: dict[bytes, VelaResult] = {}
        nodes = self.edge.exported_program().graph.nodes
        self.operators = [x for x in nodes if x.op == "call_function" and not is_conversion(x)]

    def attempt(
        self, refused: Mapping[str, str], held_back: Collection[Node] = ()
    ) -> DelegatedProgram:
        """`refused` gives the reason for each node, by name, that must stay on the CPU."""
        excluded = {*refused, *(node.name for node in held_back)}
        edge, objections = partitioning.partition(self.edge, self.vela.accelerator, excluded)
        fallbacks = list_fallbacks(edge.exported_program().graph, {**objections, **refused})
        partitions = tuple(self._compile(*call) for call in partitioning.delegate_calls(edge))
        deployable = self.deployable
        lowered = DelegatedProgram(
            partitioning.expand_for_cpu(edge),
            partitions,
            deployable.inputs,
            deployable.outputs,
            deployable.states,
            self.vela,
        )
        self.reference.check(lowered)
        return replace(lowered, fallbacks=fallbacks)

    def blame(self, refused: Mapping[str, str], refusal: RefusalError) -> dict[str, str]:
        """Bisects for the first operator that spoils an attempt when it joins those before it."""
        candidates = [node for node in self.operators if node.name not in refused]
        named = [x for x in candidates if f"({_kind(x)[0]})" in str(refusal).lower()]
        if len(named) == 1:  # as in "operation (ArgMax) could not run"
            return _with_kin(named[0], candidates, refusal)
        works, fails = -1, len(candidates)  # numbers of leading operators offered to the NPU
        while fails - works > 1:
            middle = (works + fails + 1) // 2 if fails > 1 else 0
            try:
                self.attempt(refused, candidates[middle:])
                works = middle
            except RefusalError as earlier:
                fails, refusal = middle, earlier
        if fails == 0:
            raise ModelError(
                f"The model cannot be lowered even with nothing more on the NPU: {refusal}. "
                "This is a fault in ExecuTorch or in the ethos-u backend."
            )
        return _with_kin(candidates[fails - 1], candidates, refusal)

    def _compile(self, call: Node, delegate: Any) -> Partition:
        try:
            data, origins = to_tosa(delegate.original_module, self.vela.accelerator)
        except McuError:
            raise
        except Exception as error:
            raise RefusalError(f"ExecuTorch cannot express it in TOSA: {summary(error)}") from error
        tosa = Tosa(data)
        if tosa.operator_counts["ARITHMETIC_RIGHT_SHIFT"] and "u85" not in self.vela.accelerator:
            raise RefusalError("Vela would make this shift round")
        inputs, outputs = [x.meta["val"] for x in call.all_input_nodes[1:]], call.meta["val"]
        if [tuple(x.shape) or (1,) for x in (*inputs, *outputs)] != [
            shape or (1,) for shape in (*tosa.input_shapes, *tosa.output_shapes)
        ]:
            raise RefusalError("its TOSA has other inputs or outputs than its partition")
        if data not in self._compiled:
            self._compiled[data] = self.vela.compile(data)
        compiled = self._compiled[data]
        placed = [x.nbytes for x in (*compiled.inputs, *compiled.outputs)]
        if placed != list(map(_bytes, (*inputs, *outputs))):
            raise RefusalError("Vela lays out its inputs or outputs with other sizes")
        partitioning.attach_blob(delegate, compiled.blob, self.vela.accelerator, self.vela.flags)
        results = delegate.original_module.graph.output_node().args[0]
        return Partition(tosa, compiled, origins, tuple(map(_describe, results)))


def _with_kin(culprit: Node, candidates: list[Node], refusal: RefusalError) -> dict[str, str]:
    """Adds what would be found next: its other unrolled steps, and readers of its int64 result."""
    kin = [node for node in candidates if _kind(node) == _kind(culprit) and _kind(node)[1]]
    if getattr(culprit.meta["val"], "dtype", None) == torch.int64:
        kin += culprit.users
    return {node.name: str(refusal) for node in (culprit, *kin)}


def _kind(node: Node) -> tuple[str, str]:
    return partitioning.operator_name(node), read_user_operator(node.meta)[1]


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _describe(result: Node) -> dict[str, Any]:
    """An output of a partition, in the terms of the float graph."""
    quantized = partitioning.operator_name(result) == "quantize_per_tensor"
    producer = result.all_input_nodes[0] if quantized else result
    scale, zero_point = result.args[1:3] if quantized else (1.0, 0)
    return {
        "operator": read_user_operator(producer.meta)[0] or partitioning.operator_name(producer),
        "source": read_origin(producer.meta).node,
        "source_order": list(range(result.meta["val"].dim())),
        "scale": scale,
        "zero_point": zero_point,
    }
