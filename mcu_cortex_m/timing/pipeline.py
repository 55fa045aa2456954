"""An in-order pipeline. A core is a table that says what each kind of instruction occupies."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from mcu_core.model.targets import Target
from mcu_core.stages.timing import Disassembled, TimingModel
from mcu_cortex_m.timing.instructions import Instruction, Names, parse
from mcu_cortex_m.timing.mnemonics import Kind


@dataclass(frozen=True)
class Cost:
    """What an instruction occupies, and when its operands and results are due."""

    # For how many cycles nothing else issues. One that takes more than one cycle issues alone.
    cycles: int = 1
    # It needs all of `pipes`, or any one of them with `any_pipe`, and holds them for `busy` cycles.
    pipes: tuple[str, ...] = ()
    any_pipe: bool = False
    busy: int = 1
    # Its results can be read so many cycles after its last cycle of issue.
    latency: int = 1
    # It needs these operands a cycle before it issues, and those only a cycle after.
    early: Names = frozenset()
    late: Names = frozenset()
    # On a core with dual issue: whether it may be the first, and the second, of a pair.
    leads: bool = False
    follows: bool = False


@dataclass(frozen=True, eq=False)
class CoreTiming(TimingModel):
    """`cost` prices an instruction, and `adjust` adds cycles that depend on the one before it.

    `refill` is what a taken branch costs beyond its own cycle.
    """

    name: str
    note: str
    price: Callable[[Instruction], Cost]
    refill: int
    adjust: Callable[[Instruction, Instruction], int] | None = None

    @cached_property
    def cost(self) -> Callable[[Instruction], Cost]:
        return lru_cache(maxsize=1 << 16)(self.price)

    def supports(self, target: Target) -> bool:
        return target.toolchain is not None and f"-mcpu={self.name}" in target.toolchain.flags

    def cycles_after(
        self, before: Sequence[Disassembled], block: Sequence[Disassembled], jumped: bool
    ) -> int:
        pipeline = Pipeline(self)
        pipeline.run(parse(*each) for each in before)
        start = pipeline.cycles
        if jumped:
            pipeline.jump()
        pipeline.run(parse(*each) for each in block)
        return pipeline.cycles - start

    def cycles(self, lines: Sequence[str], *, looping: bool = False) -> int:
        """For lines of a generator's assembly, which run once from top to bottom.

        With `looping`, for one round of a loop that they are the body of, its branch included.
        """
        code = [Disassembled(line, 4) for line in lines if is_instruction(line)]
        return self.cycles_after(code if looping else [], code, looping)


def is_instruction(line: str) -> bool:
    """As opposed to a label, a directive or a comment."""
    text = line.strip()
    return text[:1].isalpha() and not text.endswith(":")


class Pipeline:
    """The state of a core after some instructions. `cycles` have been spent on them."""

    def __init__(self, core: CoreTiming) -> None:
        self.core = core
        self.cycles = 0
        self._last: Instruction | None = None
        # Whether the last cycle has room for a second instruction.
        self._open = False
        # The first cycle in which each register can be read, and each pipe is free.
        self._ready: dict[str, int] = {}

    def copy(self) -> "Pipeline":
        twin = Pipeline(self.core)
        twin.cycles, twin._last, twin._open = self.cycles, self._last, self._open
        twin._ready = self._ready.copy()
        return twin

    def start_of(self, instruction: Instruction) -> int:
        """The cycle in which it would issue, if it came next."""
        cost, ready = self.core.cost(instruction), self._ready
        start = self.cycles - (self._open and cost.follows)
        if self.core.adjust and self._last:
            start += self.core.adjust(self._last, instruction)
        # This is the scheduler's innermost loop, where comparing beats calling `max`.
        for register in instruction.reads:
            if (due := ready.get(register, -1)) >= start:
                due += (register in cost.early) - (register in cost.late)
                start = due if due > start else start
        if cost.any_pipe:
            return max(start, min(ready.get(pipe, 0) for pipe in cost.pipes))
        for pipe in cost.pipes:
            if (free := ready.get(pipe, 0)) > start:
                start = free
        return start

    def issue(self, instruction: Instruction) -> None:
        cost, ready, start = self.core.cost(instruction), self._ready, self.start_of(instruction)
        self._open = cost.leads and start >= self.cycles
        self.cycles, self._last = start + cost.cycles, instruction
        pipes = cost.pipes
        if cost.any_pipe:
            pipes = (next(pipe for pipe in pipes if ready.get(pipe, 0) <= start),)
        for pipe in pipes:
            ready[pipe] = start + cost.busy
        if cost.latency:
            for register in instruction.writes:
                ready[register] = self.cycles - 1 + cost.latency
            # The address unit forwards what it writes back, and the flags arrive in time.
            for register in instruction.updated:
                ready[register] = start
            ready.pop("flags", None)

    def run(self, instructions: Iterable[Instruction]) -> None:
        for instruction in instructions:
            self.issue(instruction)

    def jump(self) -> None:
        """Accounts for the last instruction being a branch that was taken."""
        if self._last and self._last.kind is not Kind.LOOP_END:
            self.cycles += self.core.refill
            self._open = False
