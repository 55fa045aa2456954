"""Runs many samples through a build, in order and in constant memory."""

import itertools
import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from mcu_core.base.arrays import Array, Step
from mcu_core.base.errors import McuError, SimulationError, warn
from mcu_core.base.upstream_logs import upstream_logs_hidden
from mcu_core.data.dataset import Dataset
from mcu_core.data.recordings import samples_for
from mcu_core.model.memory_format import TensorSpec
from mcu_core.results.iteration import IterationResult
from mcu_core.runtime.build import Build
from mcu_core.runtime.saturation import SaturationWatch
from mcu_core.stages.registry import registry

# Saved graphs that can run in a simulator's place.
GRAPHS = ("float", "quantized")
_CHUNK_SAMPLES, _CHUNK_BYTES = 256, 8 << 20
_CHUNKS_IN_FLIGHT = 16
_CLIPPED_SHARE = 0.1


def run_samples(
    build: Build,
    data: Any,
    simulator: str | None = None,
    options: Mapping[str, Any] | None = None,
    jobs: int = 1,
    executor: Executor | None = None,
) -> Generator[IterationResult, None, None]:
    """Yields each sample's outputs. `data` is anything that `Dataset.open` takes.

    `jobs` processes, or any executor, share the samples. A stateful model runs in one piece.
    The simulators "float" and "quantized" are the saved graphs of those stages.
    """
    if jobs < 1:
        raise McuError(f"The number of jobs must be at least 1, not {jobs}.")
    dataset = samples_for(build, data)
    name = simulator if simulator in GRAPHS else build.choose_simulator(simulator, options)
    assert name is not None
    watch = SaturationWatch(build.outputs)
    with closing(_results(build, dataset, name, options, jobs, executor)) as results:
        try:
            for result in results:
                if name != "float":
                    watch.add(list(result.values()))
                yield result
        except BrokenExecutor:
            raise SimulationError(
                "A worker process died, as happens when memory runs out. Use fewer jobs."
            ) from None
    watch.report()


def _results(
    build: Build,
    dataset: Dataset,
    name: str,
    options: Mapping[str, Any] | None,
    jobs: int,
    executor: Executor | None,
) -> Generator[IterationResult, None, None]:
    samples = _watch_ranges(build.inputs, (sample.inputs for sample in dataset))
    is_hardware = name not in GRAPHS and registry().simulators[name].is_hardware
    if build.stateful or is_hardware or (jobs == 1 and executor is None):
        yield from _run(build, name, options, samples)
        return
    sample_bytes = 4 * sum(spec.nbytes for spec in build.inputs)
    workers = jobs if executor is None or jobs > 1 else _CHUNKS_IN_FLIGHT
    size = max(1, min(_CHUNK_SAMPLES, _CHUNK_BYTES // sample_bytes, -(-len(dataset) // workers)))
    pending: deque[Future[list[IterationResult]]] = deque()
    with ExitStack() as stack:
        if executor is None:
            pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
            executor = stack.enter_context(pool)
        stack.callback(lambda: [future.cancel() for future in pending])
        while chunk := list(itertools.islice(samples, size)):
            pending.append(executor.submit(_run_chunk, build, name, options, chunk))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def promised_equal(build: Build, simulators: Sequence[str]) -> list[str]:
    """Those of these simulators that must give the same bytes, because they share an oracle.

    An artifact's float fallbacks free it from the bytes of the integer graph.
    """
    known = registry().simulators
    groups: dict[str, list[str]] = {}
    for name in simulators:
        oracle = name
        while (earlier := known.get(known[oracle].oracle or "")) and not earlier.why_not(build):
            oracle = earlier.name
        if oracle == "reference" and any(each.artifact == name for each in build.fallbacks):
            oracle = name
        groups.setdefault(oracle, []).append(name)
    return max(groups.values(), key=len, default=[])


def _run_chunk(
    build: Build, name: str, options: Mapping[str, Any] | None, samples: list[Sequence[Array]]
) -> list[IterationResult]:
    return list(_run(build, name, options, samples))


def _run(
    build: Build, name: str, options: Mapping[str, Any] | None, samples: Iterable[Sequence[Array]]
) -> Iterator[IterationResult]:
    with _started(build, name, options) as run:
        for inputs in samples:
            start = time.perf_counter()
            outputs = {spec.name: x for spec, x in zip(build.outputs, run(inputs), strict=True)}
            yield IterationResult(outputs, time.perf_counter() - start, name)


@contextmanager
def _started(
    build: Build, name: str, options: Mapping[str, Any] | None
) -> Iterator[Callable[[Sequence[Array]], list[Array]]]:
    if name not in GRAPHS:
        with build.runner(name, options) as session:
            yield session.run_arrays
        return
    with upstream_logs_hidden():
        from mcu_core.storage.torch_graphs import load_program

        step: Step = load_program(build, name).start()
    if build.streaming:
        step = build.streaming.on_hops(step, build.inputs)

    def run(inputs: Sequence[Array]) -> list[Array]:
        outputs = step(build.signature.physical_inputs(inputs))
        return [spec.to_logical(x) for spec, x in zip(build.outputs, outputs, strict=True)]

    yield run


def _watch_ranges(
    specs: Sequence[TensorSpec], samples: Iterable[Sequence[Array]]
) -> Iterator[Sequence[Array]]:
    """Passes samples on, and at the end warns if they were scaled unlike the calibration data."""
    ranges = {index: spec.value_range for index, spec in enumerate(specs) if spec.value_range}
    clipped, seen = dict.fromkeys(ranges, 0.0), 0
    for inputs in samples:
        seen += 1
        for index, (low, high) in ranges.items():
            margin = 0.01 * (high - low)
            clipped[index] += (
                (inputs[index] < low - margin) | (inputs[index] > high + margin)
            ).mean()
        yield inputs
    for index, (low, high) in ranges.items():
        if clipped[index] > _CLIPPED_SHARE * seen:
            warn(
                f"{clipped[index] / seen:.0%} of the values of '{specs[index].name}' lie outside "
                f"its calibrated range {low:.3g}..{high:.3g}. Scale them like the calibration data."
            )
