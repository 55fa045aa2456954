"""What instructions cost on each core, with memory that has no wait states.

docs/internals/cycles.md gives the source of each table, and what it was checked against.
"""

from dataclasses import replace

from mcu_core.model.targets import Target
from mcu_cortex_m.timing.instructions import Instruction
from mcu_cortex_m.timing.mnemonics import Kind
from mcu_cortex_m.timing.pipeline import CoreTiming, Cost

_LISTS = (Kind.LOAD_LIST, Kind.STORE_LIST, Kind.LOAD_PAIR, Kind.STORE_PAIR)
_SINGLE_LOADS = (Kind.LOAD, Kind.LOAD_NARROW)
_DIVIDE = 7


def _taking(cycles: int) -> Cost:
    """On a core that runs one instruction at a time, so that every result is ready for the next."""
    return Cost(cycles, latency=0)


def _m0plus(instruction: Instruction) -> Cost:
    if instruction.kind.loads or instruction.kind.stores:
        return _taking(1 + instruction.elements + ("pc" in instruction.writes))
    return _taking(2 if instruction.name == "bl" else 1)


def _m4(instruction: Instruction) -> Cost:
    kind = instruction.kind
    if kind is Kind.STORE and len(instruction.address) == 1:
        return _taking(1)  # It goes to the write buffer.
    if kind.loads or kind.stores:
        return _taking(1 + instruction.elements)
    if kind is Kind.DIVIDE:
        return _taking(_DIVIDE)
    return _taking(2 if instruction.name in ("tbb", "tbh") else 1)


def _m4_neighbours(previous: Instruction, instruction: Instruction) -> int:
    kind = instruction.kind
    if kind is Kind.IT:
        return -(previous.size == 2)
    if not instruction.address:
        return 0
    depends = not instruction.address.isdisjoint(previous.writes - previous.updated)
    if previous.kind in _SINGLE_LOADS:
        # A single access overlaps the load before it, unless it needs that for its address.
        return -(not depends and kind not in _LISTS and _m4(instruction).cycles == 2)
    return int(depends and not previous.kind.loads)


_M3_MULTIPLIES = {"mla": 2, "mls": 2, "smull": 4, "umull": 4, "smlal": 5, "umlal": 5}


def _m3(instruction: Instruction) -> Cost:
    slow = _M3_MULTIPLIES.get(instruction.name)
    return _taking(slow) if slow else _m4(instruction)


def _m33(instruction: Instruction) -> Cost:
    kind = instruction.kind
    if kind in _LISTS:
        return Cost(instruction.elements)
    if kind is Kind.DIVIDE:
        return Cost(_DIVIDE)
    if kind.loads or kind in (Kind.MULTIPLY, Kind.LONG_MULTIPLY):
        return Cost(latency=2, late=instruction.late)
    return Cost(late=instruction.late)


def _paired(*pipes: str, latency: int = 1) -> Cost:
    return Cost(pipes=pipes, latency=latency, leads=True, follows=True)


_M7 = {
    Kind.ALU: _paired(),
    Kind.SHIFT: _paired("shifter"),
    Kind.EXTEND: _paired("dsp"),
    Kind.SIMD: _paired("dsp"),
    Kind.BITFIELD: _paired("dsp", "shifter"),
    Kind.SATURATE: _paired("dsp", "shifter", latency=2),
    Kind.MULTIPLY: _paired("multiplier", latency=2),
    Kind.LONG_MULTIPLY: _paired("multiplier", latency=2),
    Kind.DIVIDE: Cost(_DIVIDE),
    Kind.LOAD: _paired(),
    Kind.LOAD_NARROW: _paired(latency=2),
    # A store shares its last stage with the multiplier.
    Kind.STORE: _paired("multiplier"),
    Kind.BRANCH: _paired("branch"),
    Kind.IT: _paired(),
    Kind.FLOAT: _paired("float", latency=3),
}


def _m7(instruction: Instruction) -> Cost:
    kind = instruction.kind
    cost = Cost(-(-instruction.elements // 2)) if kind in _LISTS else _M7.get(kind, Cost())
    return replace(cost, early=instruction.address, late=instruction.late)


def _m7_strict(instruction: Instruction) -> Cost:
    """With three more rules that llvm-mca applies.

    The DSP unit takes only the first of a pair, the shifter reads early, and an instruction whose
    result is late is only the second of a pair.
    """
    cost = _m7(instruction)
    early = instruction.reads if "sat" in instruction.name else cost.early | instruction.shifted
    leads, follows = cost.leads and cost.latency == 1, cost.follows and "dsp" not in cost.pipes
    return replace(cost, early=early, leads=leads, follows=follows)


def _two_beats(pipe: str, latency: int = 1) -> Cost:
    return Cost(pipes=(pipe,), busy=2, latency=latency)


_M55 = {
    Kind.VECTOR_LOAD: _two_beats("memory"),
    Kind.VECTOR_STORE: _two_beats("memory"),
    Kind.VECTOR_ALU: _two_beats("integer"),
    Kind.VECTOR_ROUND: _two_beats("integer", latency=2),
    Kind.VECTOR_NARROW: _two_beats("integer", latency=3),
    Kind.VECTOR_MULTIPLY: _two_beats("multiplier", latency=2),
    Kind.VECTOR_SUM: _two_beats("multiplier", latency=2),
    Kind.VECTOR_COMPARE: _two_beats("multiplier"),
    Kind.FROM_LANES: _two_beats("multiplier"),
    Kind.TO_LANES: Cost(pipes=("integer", "multiplier"), any_pipe=True, busy=2),
    Kind.FLOAT: Cost(pipes=("multiplier",), latency=2),
    Kind.LOAD: Cost(latency=2),
    Kind.LOAD_NARROW: Cost(latency=2),
    Kind.MULTIPLY: Cost(latency=2),
    Kind.LONG_MULTIPLY: Cost(latency=2),
    Kind.SATURATE: Cost(latency=2),
    Kind.DIVIDE: Cost(_DIVIDE),
    Kind.LOOP_END: Cost(0),
}


def _m55(instruction: Instruction) -> Cost:
    kind = instruction.kind
    if kind in _LISTS:
        cost = Cost(-(-instruction.elements // 2), latency=2)
    elif kind in (Kind.GATHER, Kind.SCATTER):
        # The memory pipe takes two addresses a cycle.
        cycles = max(instruction.elements // 2, 2)
        cost = Cost(cycles - 1, ("memory",), busy=cycles, latency=2, early=instruction.address)
    else:
        cost = _M55.get(kind, Cost())
    return replace(cost, late=instruction.late)


def _note(basis: str) -> str:
    return f"Cycles are estimated from {basis}, with no memory wait states."


_DOCUMENTED = _note("Arm's documented timings")

CORES = {
    core.name: core
    for core in (
        CoreTiming("cortex-m0plus", _note("Arm's timings with the fast multiplier"), _m0plus, 1),
        CoreTiming("cortex-m3", _DOCUMENTED, _m3, 2, _m4_neighbours),
        CoreTiming("cortex-m4", _DOCUMENTED, _m4, 2, _m4_neighbours),
        CoreTiming("cortex-m33", _note("an uncalibrated model of the pipeline"), _m33, 1),
        CoreTiming("cortex-m7", _note("a model of dual issue"), _m7, 0),
        CoreTiming("cortex-m55", _note("a model of Helium's overlapping beats"), _m55, 1),
    )
}

# Code that is tuned for the stricter rules is fast whether they hold or not.
_FOR_TUNING = CORES | {"cortex-m7": replace(CORES["cortex-m7"], price=_m7_strict)}


def core_timing(target: Target) -> CoreTiming:
    """The model to tune for: the target's own, or else that of a core with its instructions."""
    for core in _FOR_TUNING.values():
        if core.supports(target):
            return core
    stand_ins = {"mve": "cortex-m55", "dsp": "cortex-m4", "thumb2": "cortex-m3"}
    names = (name for feature, name in stand_ins.items() if feature in target.features)
    return CORES[next(names, "cortex-m0plus")]
