"""Runs samples through every stage of a build at once, and compares them layer by layer."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import McuError
from mcu_core.base.options import parse_options, share_options
from mcu_core.base.upstream_logs import upstream_logs_hidden
from mcu_core.data.dataset import Dataset
from mcu_core.debug import diagnosis
from mcu_core.debug.causes import ranked_causes
from mcu_core.debug.graph_layers import PartitionOutputs, QuantizedLayers
from mcu_core.debug.graph_values import GraphTracer, GraphValues
from mcu_core.debug.integer_layers import IntegerLayers
from mcu_core.debug.reproducer import reproducer_files
from mcu_core.debug.result import DebugResult
from mcu_core.debug.rows import NO_FLOAT_VALUE, LayerRow, Probe
from mcu_core.evaluators.numerical import OutputError
from mcu_core.evaluators.run import simulator_options_of
from mcu_core.evaluators.trial import baseline_of
from mcu_core.ir.storage import KIND, load_graph
from mcu_core.results.thresholds import Thresholds
from mcu_core.runtime.build import Build
from mcu_core.runtime.execution import promised_equal
from mcu_core.runtime.session import Session
from mcu_core.stages.registry import registry


def debug_build(
    build: Build,
    data: Any,
    simulator: str | None = None,
    options: Mapping[str, Any] | None = None,
    samples: int = 16,
) -> DebugResult:
    """Traces the first `samples` of the data. `options` are pass marks, and the simulator's."""
    if samples < 1:
        raise McuError(f"Debugging needs at least one sample, not {samples}.")
    if build.streaming:
        raise McuError(
            "A streaming build gives the bytes of the windowed one, whose layers can be compared "
            "with float. Compile without stream, and debug that build."
        )
    others = simulator_options_of(build, simulator)
    shares, simulator_options = share_options({"marks": Thresholds}, options, others)
    thresholds = parse_options(Thresholds, shares["marks"], "debug")
    name = build.choose_simulator(simulator, simulator_options)
    inputs = [x.inputs for x in itertools.islice(Dataset.open(data, build.inputs), samples)]
    with upstream_logs_hidden():
        comparison = _Comparison(build, name)
        with ExitStack() as stack:
            target = stack.enter_context(build.runner(name, simulator_options))
            oracle = comparison.oracle and stack.enter_context(build.runner(comparison.oracle))
            comparison.run(inputs, target, oracle or None)
        return comparison.result(thresholds, inputs, simulator_options)


def _traces(
    session: Session, inputs: Sequence[Sequence[Array]]
) -> Iterator[tuple[list[Array], dict[str, Array]]]:
    """Each sample's outputs and trace. Both need a run, and each run starts from the same state."""
    outputs = [session.run_arrays(sample) for sample in inputs]
    session.reset()
    for sample, results in zip(inputs, outputs, strict=True):
        yield results, session.runner.trace(session.encode(sample))


class _Comparison:
    def __init__(self, build: Build, simulator: str) -> None:
        self._build, self._simulator = build, simulator
        oracle = registry().simulators[simulator].oracle
        promised = oracle and len(promised_equal(build, [simulator, oracle])) == 2
        self.oracle = oracle if promised else None
        # A build from an integer file has no float model, so only its kernels can be at fault.
        self._tracer = GraphTracer(build) if baseline_of(build) == "float" else None
        self._quantized = QuantizedLayers(self._tracer.points() if self._tracer else [])
        self._reference = None if self._tracer else build.runner("reference")
        graph = build.artifact(KIND)
        self._integer = graph and IntegerLayers(build, load_graph(graph), simulator, bool(promised))
        observed = [entry for a in build.artifacts for entry in a.details.get("observed", ())]
        self._partitions = PartitionOutputs(observed, self._quantized)
        self._errors = [OutputError(spec) for spec in build.outputs]
        self._ends = [
            Probe(
                LayerRow("output", s.name, dtype=s.dtype, output_index=i, is_output=True),
                s.scale,
                0,
            )
            for i, s in enumerate(build.outputs)
        ]

    def run(
        self, inputs: Sequence[Sequence[Array]], target: Session, oracle: Session | None
    ) -> None:
        expected = _traces(oracle, inputs) if oracle else itertools.repeat((None, None))
        for sample, (outputs, seen), (oracle_outputs, oracle_seen) in zip(
            inputs, _traces(target, inputs), expected, strict=False
        ):
            physical = self._build.signature.physical_inputs(sample)
            if self._tracer:
                values = self._tracer.trace(physical)
            else:
                assert self._reference is not None
                pairs = zip(self._build.outputs, self._reference.run_arrays(sample), strict=True)
                results = [spec.to_physical(x) for spec, x in pairs]
                values = GraphValues({}, {}, {}, results, results)
            self._quantized.add(values)
            self._partitions.add(values, seen, oracle_seen)
            if self._integer:
                self._integer.add(physical, values, seen)
            self._add_outputs(values, outputs, oracle_outputs)

    def _add_outputs(
        self, values: GraphValues, outputs: list[Array], oracle: list[Array] | None
    ) -> None:
        for index, (error, probe) in enumerate(zip(self._errors, self._ends, strict=True)):
            floating = error.spec.to_logical(values.float_outputs[index])
            error.add(outputs[index], floating)
            probe.add_float(outputs[index], floating, None)
            if oracle:
                probe.add_kernel(outputs[index], oracle[index])
            if floating.dtype.kind == "f":
                quantized = error.spec.to_logical(values.quantized_outputs[index])
                probe.add_lowering((oracle or outputs)[index], quantized, floating)

    def result(
        self,
        thresholds: Thresholds,
        inputs: Sequence[Sequence[Array]],
        simulator_options: dict[str, Any],
    ) -> DebugResult:
        build, integer = self._build, self._integer
        ends = [probe.finish(thresholds) for probe in self._ends]
        probes = integer.probes if integer else self._quantized.probes + self._partitions.probes
        rows = [probe.finish(thresholds) for probe in probes]
        outputs = {error.spec.name: error.figures() for error in self._errors}
        failures = [
            f"{name}: {miss}" for name in outputs for miss in thresholds.missed(outputs[name])
        ]
        failures += [
            f"{end.name}: {self._simulator} and {self.oracle} give different values"
            for end in ends
            if end.kernel_mismatches
        ]
        physical = [build.signature.physical_inputs(x) for x in inputs]
        if self._tracer:
            causes = ranked_causes(build, physical) if integer else diagnosis.own_losses(rows)
        else:
            causes = []
            for row in rows:
                row.reason = "" if row.reason == NO_FLOAT_VALUE else row.reason
        finding = (
            diagnosis.kernel_fault(rows + ends, self._simulator, self.oracle)
            or diagnosis.lowering_fault(rows + ends)
            or (diagnosis.quantization_loss(causes) if failures else None)
        )
        if finding:
            described = build.describe_layer(finding.layer, finding.modules)
            finding = replace(finding, description=described)
        if not integer:
            probes, rows = probes + self._ends, rows + ends
        graphs = (a.files for a in build.artifacts if a.kind.endswith("-graph"))
        files = {path: each[path] for each in graphs for path in each if path.endswith(".json")}
        if integer and integer.failing_piece:
            test = reproducer_files(
                integer.failing_piece, build, self._simulator, simulator_options
            )
            files |= {f"reproducer/{path}": data for path, data in test.items()}
        stacked = {
            spec.name: np.stack(column)
            for spec, column in zip(build.inputs, zip(*inputs, strict=True), strict=True)
        }
        tensors = [probe.tensors for probe in probes]
        return DebugResult(
            self._simulator,
            len(inputs),
            outputs,
            failures,
            finding,
            rows,
            tensors,
            stacked,
            files,
            causes,
            baseline_of(build),
        )
