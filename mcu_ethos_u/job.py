"""Operators that the NPU runs in one call of its driver."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.base.origin import Origin
from mcu_core.codegen.plan.schedule import CACHE_LINE, align
from mcu_core.codegen.selection import Offloaded
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_ethos_u.driver import driver_call
from mcu_ethos_u.errors import RefusalError
from mcu_ethos_u.tosa import Tosa, to_tosa
from mcu_ethos_u.vela import Vela, VelaResult


@dataclass(frozen=True, eq=False, kw_only=True)
class NpuJob(Offloaded):
    """It exists only while a build is written. The saved graph holds its `ops`."""

    ops: tuple[ir.Op, ...] = field(repr=False)
    tosa: Tosa = field(repr=False)
    compiled: VelaResult = field(repr=False)

    @classmethod
    def compile(
        cls,
        ops: Sequence[ir.Op],
        needed: Collection[ir.Tensor],
        vela: Vela,
        shielded: Collection[ir.Op],
    ) -> "NpuJob":
        """Its outputs are the `needed` tensors, and any that none of the operators reads."""
        read = dict.fromkeys(tensor for op in ops for tensor in op.inputs)
        written = dict.fromkeys(op.output for op in ops)
        inputs = tuple(x for x in read if x not in written and x.data is None)
        outputs = tuple(x for x in written if x in needed or x not in read)
        tosa = to_tosa(ops, inputs, outputs, vela.is_u85, shielded)
        compiled = vela.compile(tosa.data)
        placed = [x.nbytes for x in (*compiled.inputs, *compiled.outputs)]
        if placed != [x.nbytes for x in (*inputs, *outputs)]:
            raise RefusalError("Vela lays out its inputs or outputs with other sizes")
        modules = tuple(dict.fromkeys(module for op in ops for module in op.origin.modules))
        return cls(
            name=f"{ops[0].name}..{ops[-1].name}",
            inputs=inputs,
            outputs=outputs,
            origin=Origin(modules=modules if len(modules) < 3 else (modules[0], modules[-1])),
            ops=tuple(ops),
            tosa=tosa,
            compiled=compiled,
        )

    @property
    def macs(self) -> int:
        return sum(op.macs for op in self.ops)

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        graph = ir.Graph.of(self.ops, self.inputs, self.outputs)
        return tuple(ir.Interpreter(graph).run(inputs))

    def kernel(self, context: KernelContext) -> Kernel:
        compiled = self.compiled
        constants = {"payload": compiled.commands, "weights": compiled.weights}
        return Kernel(
            name="ethos_u",
            **driver_call(compiled, context.prefix),
            constants={name: np.frombuffer(data, np.uint8) for name, data in constants.items()},
            sections={name: f".rodata.ethos_u_{name}" for name in constants},
            scratch_bytes=align(compiled.scratch_bytes, CACHE_LINE),
            scratch_offsets=tuple(x.offset for x in (*compiled.inputs, *compiled.outputs)),
        )

    def details(self) -> dict[str, Any]:
        """Its entry in the manifest."""
        compiled, ops = self.compiled, {op.name: op for op in self.ops}
        layers = []
        for layer in compiled.layers:
            op = ops.get(self.tosa.layer_of(layer.tensor))
            layers.append(
                {
                    "name": op.name if op else "copy",
                    "operator": layer.operator,
                    "modules": list(op.origin.modules) if op else [],
                    "macs": layer.macs,
                    "cycles": layer.cycles,
                    "sram_bytes": layer.sram_bytes,
                }
            )
        return {
            "name": self.name,
            "operators": list(ops),
            "inputs": [tensor.name for tensor in self.inputs],
            "outputs": [tensor.name for tensor in self.outputs],
            "input_shapes": list(map(list, self.tosa.input_shapes)),
            "output_shapes": list(map(list, self.tosa.output_shapes)),
            "cycles": compiled.cycles,
            "scratch_bytes": compiled.scratch_bytes,
            "fast_scratch_bytes": compiled.fast_scratch_bytes,
            "sram_bytes": compiled.sram_bytes,
            "weight_bytes": len(compiled.weights),
            "command_bytes": len(compiled.commands),
            "layers": layers,
        }
