"""The result of the Passes stage: CPU operators around compiled NPU partitions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Interpreter, Node
from torch.fx.node import map_arg

from mcu_core.base.arrays import Array, Step
from mcu_core.base.origin import Origin
from mcu_core.model.artifacts import Fallback
from mcu_core.model.memory_format import TensorSpec
from mcu_ethos_u.tosa_graph import Tosa
from mcu_ethos_u.upstream.partitioning import CALL_DELEGATE, operator_name
from mcu_ethos_u.vela import Vela, VelaResult


@dataclass(frozen=True, eq=False)
class Partition:
    """`origins` is by TOSA tensor. `observed` describes each output, for `mcu debug`."""

    tosa: Tosa
    compiled: VelaResult
    origins: Mapping[str, Origin] = field(repr=False)
    observed: tuple[dict[str, Any], ...] = field(repr=False)


@dataclass(frozen=True, eq=False)
class DelegatedProgram:
    """`edge` is ExecuTorch's `EdgeProgramManager`. `partitions` are in execution order."""

    edge: Any = field(repr=False)
    partitions: tuple[Partition, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    states: tuple[str, ...]
    vela: Vela
    fallbacks: tuple[Fallback, ...] = ()

    def operator_counts(self) -> Counter[str]:
        """ "delegate" for each partition, CPU operators by name, and TOSA's as "tosa.CONV2D"."""
        counts = Counter(map(operator_name, self.edge.exported_program().graph.nodes))
        counts["delegate"] = counts.pop(CALL_DELEGATE.__name__, 0)
        del counts[""], counts["getitem"]
        for partition in self.partitions:
            counts.update({f"tosa.{k}": n for k, n in partition.tosa.operator_counts.items()})
        return +counts

    def start(self) -> Step:
        """Partitions run in the TOSA reference model."""
        program = self.edge.exported_program()
        signature = program.graph_signature
        held = {**program.state_dict, **program.constants}

        def step(inputs: Sequence[Array]) -> list[Array]:
            pairs = zip(self.inputs, inputs, strict=True)
            given = (torch.tensor(spec.encode(array)) for spec, array in pairs)
            arguments = [held[x.target] if x.target else next(given) for x in signature.input_specs]
            with torch.no_grad():
                results = _Host(program.graph_module, self.partitions).run(*arguments)
            arrays = []
            for spec, result in zip(signature.output_specs, results, strict=True):
                if spec.target:
                    held[spec.target] = result
                else:
                    arrays.append(result.contiguous().numpy())
            return [spec.decode(array) for spec, array in zip(self.outputs, arrays, strict=True)]

        return step


class _Host(Interpreter):
    def __init__(self, module: Any, partitions: Sequence[Partition]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._partitions = iter(partitions)

    def run_node(self, node: Node) -> Any:
        if node.target != CALL_DELEGATE:
            return super().run_node(node)
        inputs: Any = map_arg(node.args[1:], self.env.__getitem__)
        arrays = next(self._partitions).tosa.run([x.contiguous().numpy() for x in inputs])
        return [_like(array, x) for array, x in zip(arrays, node.meta["val"], strict=True)]


def _like(array: Array, example: Tensor) -> Tensor:
    return torch.from_numpy(np.array(array)).reshape(example.shape).to(example.dtype)
