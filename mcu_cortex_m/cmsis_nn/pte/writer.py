"""Writes `model.pte` with `cortex_m` operators."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.errors import ModelError
from mcu_core.codegen.pte import integers, portable
from mcu_core.codegen.pte.builder import Value
from mcu_core.codegen.pte.file import program_bytes
from mcu_core.codegen.pte.rings import emit_ring
from mcu_core.codegen.pte.writer import PteWriter, with_float_boundary
from mcu_core.ir.ops.ring import RingOp
from mcu_core.ir.ops.wide_softmax import WideSoftmax
from mcu_core.model.artifacts import Artifact, Fallback
from mcu_cortex_m.cmsis_nn.binding import bind
from mcu_cortex_m.cmsis_nn.calls import InstructionSet
from mcu_cortex_m.cmsis_nn.faults import known_fault
from mcu_cortex_m.cmsis_nn.pte import floats
from mcu_cortex_m.cmsis_nn.pte.conversion import dequantize, quantize
from mcu_cortex_m.cmsis_nn.pte.operators import emit_call, has_operator, look_up
from mcu_cortex_m.cmsis_nn.pte.recurrent import emit_recurrent
from mcu_cortex_m.cmsis_nn.pte.rewrites import rewrite


def serialize_pte(graph: ir.Graph, isa: InstructionSet, *, float_io: bool) -> Artifact:
    graph = with_float_boundary(graph) if float_io else graph
    inputs, outputs = graph.input_specs, graph.output_specs
    macs = {op.name: op.macs for op in graph.ops}
    kinds = {op.name: op.kind for op in graph.ops}
    ops = tuple(step for op in graph.ops for step in rewrite(op, isa))
    graph = replace(graph, ops=ops)
    # Sharing memory with slices and the parts of a concat saves copies, but can cost RAM.
    writers = [_Writer(graph, isa, share_parts) for share_parts in (True, False)]
    writer = min(writers, key=lambda candidate: candidate.program.peak_bytes)
    program = writer.program
    layers = [
        {
            "name": name,
            "operator": kinds.get(name, "boundary"),
            "modules": list(modules),
            "macs": macs.pop(name, 0),
        }
        for name, modules in writer.owners
    ]
    details: dict[str, Any] = {
        "instruction_set": isa.value,
        "operators": program.operators,
        "arena_bytes": program.arena_bytes,
        "state_bytes": program.state_bytes,
        "layers": layers,
    }
    files = {"model.pte": program_bytes(program, {"get_instruction_set": isa.value})}
    return Artifact("pte", files, inputs, outputs, details, tuple(writer.fallbacks))


def _why_float(op: ir.Op) -> str:
    if fault := known_fault(op):
        return fault
    if isinstance(op, ir.AvgPool):
        return "cortex_m's average pool takes neither uneven padding nor dilation"
    if op.kind.startswith("wide_"):
        return f"ExecuTorch has no integer {op.kind.removeprefix('wide_')} for int16"
    if isinstance(op, ir.Add | ir.Mul | ir.Requantize | ir.Prelu | ir.ReduceSum | ir.Matmul):
        wide = [t.dtype for t in (*op.inputs, *op.outputs) if t.dtype != "int8"]
        lacking = f"for {wide[0]}" if wide else "with these multipliers"
        return f"ExecuTorch has no integer {op.kind} {lacking}"
    return f"ExecuTorch has no integer {op.kind}"


class _Writer(PteWriter):
    def __init__(self, graph: ir.Graph, isa: InstructionSet, share_parts: bool) -> None:
        self.fallbacks: list[Fallback] = []
        self._isa = isa
        super().__init__(graph, share_parts)

    def quantize(self, source: Value, scale: float, zero_point: int, out: Value) -> None:
        quantize(self.builder, source, scale, zero_point, out)

    def dequantize(self, source: Value, scale: float, zero_point: int) -> Value:
        return dequantize(self.builder, source, scale, zero_point)

    def emit(self, op: ir.Op, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        builder, out = self.builder, outputs[0]
        if isinstance(op, ir.Lookup) and op.input.dtype != "int16" and op.table.itemsize == 1:
            look_up(builder, inputs[0], np.roll(op.table, 128 * (op.input.dtype == "uint8")), out)
            return
        call = bind(op, self._isa)
        if call is not None and has_operator(call):
            emit_call(builder, call, inputs, out, self._isa)
            return
        if type(op) in portable.EMITTERS:
            portable.EMITTERS[type(op)](builder, op, inputs, out)
            return
        if isinstance(op, RingOp):
            emit_ring(builder, op, inputs, outputs)
            return
        # A stream's subtotals are such sums, and must give the windowed build's bytes.
        # A softmax in float would be far from the reference's tables on long rows.
        if isinstance(op, ir.ReduceSum | WideSoftmax) and "int16" in (op.input.dtype, out.dtype):
            integers.EMITTERS[type(op)](builder, op, inputs, out)
            return
        if isinstance(op, ir.Recurrent):
            emit_recurrent(builder, op, inputs, outputs)
        elif type(op) in floats.EMITTERS:
            floats.EMITTERS[type(op)](builder, op, inputs, out)
        else:
            where = f" ({op.origin.line})" if op.origin.line else ""
            raise ModelError(
                f"The layer '{op.name}'{where} cannot go into a .pte file: {_why_float(op)}. "
                "Use the C, or the cortex-m backend."
            )
        self.fallbacks.append(Fallback("pte", op.kind, _why_float(op), op.origin.line))
