"""Decides what runs on the NPU, and compiles it. What Vela refuses or gets wrong is found here."""

from dataclasses import dataclass, replace

from mcu_core import ir
from mcu_core.stages.context import Context
from mcu_ethos_u.checking import StreamCheck
from mcu_ethos_u.errors import RefusalError
from mcu_ethos_u.job import NpuJob
from mcu_ethos_u.partition import needed_outside, partition
from mcu_ethos_u.tosa import why_not_on_npu
from mcu_ethos_u.vela import Vela


@dataclass(frozen=True)
class Placement:
    """`graph` has a job in place of its operators. `on_host` says why each other one is not."""

    graph: ir.Graph
    on_host: dict[ir.Op, str]

    @property
    def jobs(self) -> list[NpuJob]:
        return [op for op in self.graph.ops if isinstance(op, NpuJob)]


def place(graph: ir.Graph, vela: Vela, context: Context) -> Placement:
    placer = _Placer(graph, vela, context)
    while (ops := placer.attempt()) is None:
        pass
    reasons = {op: placer.on_host[op] for op in ops if op in placer.on_host}
    return Placement(replace(graph, ops=ops), reasons)


class _Placer:
    def __init__(self, graph: ir.Graph, vela: Vela, context: Context) -> None:
        self._graph, self._vela = graph, vela
        self._progress = context.diagnostics.progress
        self._streams = StreamCheck(graph, context)
        self.on_host = {
            op: why
            for op in graph.ops
            if (why := context.options.why_on_host(op) or why_not_on_npu(op, vela.is_u85))
        }
        self._shielded: set[ir.Op] = set()
        self._compiled: dict[tuple[ir.Op, ...], NpuJob] = {}
        self._settings_work = False

    def attempt(self) -> tuple[ir.Op, ...] | None:
        """The operators and jobs in order. None if a job failed, and its cause was dealt with."""
        steps = partition(self._graph, self.on_host)
        jobs = [step for step in steps if isinstance(step, tuple)]
        for done, ops in enumerate(jobs):
            self._progress("Compiling with Vela", done, len(jobs))
            if refusal := self._try(ops):
                self._avoid(ops, refusal)
                return None
        return tuple(self._compiled[x] if isinstance(x, tuple) else x for x in steps)

    def _try(self, ops: tuple[ir.Op, ...]) -> str | None:
        """Compiles and checks a job. Returns what is wrong with it, if anything."""
        if ops not in self._compiled:
            try:
                needed = needed_outside(ops, self._graph)
                job = NpuJob.compile(ops, needed, self._vela, self._shielded)
                self._streams.check(job, self._vela)
            except RefusalError as refusal:
                return str(refusal)
            self._compiled[ops], self._settings_work = job, True
        return None

    def _avoid(self, ops: tuple[ir.Op, ...], refusal: str) -> None:
        """Bisects for the first operator that spoils the job when it joins those before it.

        Most faults come from Vela merging neighbours, so copies around it are tried first.
        """
        if not self._settings_work:
            self._vela.check_settings()
            self._settings_work = True
        works, fails = 0, len(ops)
        while fails - works > 1:
            self._progress(
                "Finding the layer that Vela fails on", len(ops) - fails + works, len(ops)
            )
            middle = (works + fails) // 2
            if earlier := self._try(ops[:middle]):
                fails, refusal = middle, earlier
            else:
                works = middle
        culprit = ops[fails - 1]
        if culprit in self._shielded or (fails > 1 and self._try((culprit,))) or fails == 1:
            self.on_host[culprit] = refusal
        self._shielded.add(culprit)
        self._compiled = {key: job for key, job in self._compiled.items() if culprit not in key}
