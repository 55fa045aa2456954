"""Runs Vela's command streams, and compares them with the operators that they stand for."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError, SimulationError
from mcu_core.ir.storage import graph_artifact
from mcu_core.model.build_data import BuildData
from mcu_core.model.signature import Signature
from mcu_core.stages.context import Context
from mcu_core.stages.registry import registry
from mcu_ethos_u.artifacts import job_artifacts
from mcu_ethos_u.errors import RefusalError
from mcu_ethos_u.job import NpuJob
from mcu_ethos_u.vela import Vela

_TYPICAL_SAMPLES = 2
_RANDOM_SAMPLES = 2


class StreamCheck:
    """Typical inputs keep every layer in its working range. Random ones reach the saturations."""

    def __init__(self, graph: ir.Graph, context: Context) -> None:
        self._target = context.target
        self._simulator = registry().simulators.get("npu")
        self._typical: list[Mapping[ir.Tensor, Array]] = []
        if self._simulator is None:
            context.diagnostics.warn(
                "Vela's command streams were not checked, because the npu simulator is not "
                "installed. Vela compiles some graphs wrongly, so install it and compile again."
            )
            return
        interpreter = ir.Interpreter(graph)
        for sample in context.samples[:_TYPICAL_SAMPLES]:
            stored = [spec.encode(x) for spec, x in zip(graph.input_specs, sample, strict=True)]
            with suppress(DataError):
                self._typical.append(interpreter.trace(stored))

    def check(self, job: NpuJob, vela: Vela) -> None:
        if self._simulator is None:
            return
        graph = ir.Graph.of(job.ops, job.inputs, job.outputs)
        artifacts = (graph_artifact(graph), *job_artifacts([job], vela))
        signature = Signature.of_tensors(graph.input_specs, graph.output_specs)
        build = BuildData("model", "ethos-u", self._target, {}, signature, artifacts)
        reference = ir.Interpreter(graph)
        try:
            with closing(self._simulator.open(build, self._simulator.Options())) as runner:
                for inputs in self._samples(job.inputs):
                    if not all(map(np.array_equal, runner.invoke(inputs), reference.run(inputs))):
                        raise RefusalError("Vela's command stream for it gives wrong values")
        except SimulationError as error:
            raise RefusalError(f"it fails in simulation: {str(error).split('. ')[0]}") from error

    def _samples(self, inputs: Sequence[ir.Tensor]) -> list[list[Array]]:
        samples = [[x[t] for t in inputs] for x in self._typical if x.keys() >= set(inputs)]
        random = np.random.default_rng(0)
        for index in range(_RANDOM_SAMPLES):
            # The first covers the whole range, and the next an eighth of it.
            reaches = [tensor.reach >> 3 * index for tensor in inputs]
            samples.append(
                [
                    np.clip(
                        t.zero_point + random.integers(-reach, reach, t.shape), *t.limits
                    ).astype(t.dtype)
                    for t, reach in zip(inputs, reaches, strict=True)
                ]
            )
        return samples
