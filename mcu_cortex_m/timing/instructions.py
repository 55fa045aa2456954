"""Reads a line of Thumb or Helium assembly: its kind, and what it reads and writes.

Lines come from the kernel generators and from objdump. Besides registers, an instruction may use
`flags` (N, Z, C and V), `ge` (the flags of `sel`) and `p0` (Helium's predicate). Floating-point
registers count as the vector register that holds them.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from mcu_cortex_m.timing.mnemonics import Kind, Mnemonic, mnemonic_of

_ALIASES = {"sb": "r9", "sl": "r10", "fp": "r11", "ip": "r12", "r13": "sp", "r14": "lr"}
_REGISTER = re.compile(r"(?<![\w.#])(?:[rsdq]\d+|sb|sl|fp|ip|sp|lr|pc)\b")
_RANGE = re.compile(r"([rsdq])(\d+) ?- ?[rsdq](\d+)")
_OPERAND = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,\[{])+")
_SHIFTED = re.compile(r", ?(?:lsl|lsr|asr|ror|rrx)\b")

Names = frozenset[str]
_NONE: Names = frozenset()


@dataclass(frozen=True, eq=False)
class Instruction:
    """`address`, `late` and `shifted` are parts of `reads`, and `updated` is a part of `writes`."""

    text: str
    name: str
    kind: Kind
    size: int
    reads: Names
    writes: Names
    # The registers that form an address, and the one that write-back moves.
    address: Names = _NONE
    updated: Names = _NONE
    # What is needed only at the end: a running sum, or the value to store.
    late: Names = _NONE
    # The operand that passes through the shifter first.
    shifted: Names = _NONE
    # How many words a load or store of a list moves, or how many lanes a gather or scatter has.
    elements: int = 1
    conditional: bool = False


@lru_cache(maxsize=1 << 16)
def parse(text: str, size: int = 4) -> Instruction:
    """An unknown mnemonic gets `Kind.OTHER`, and nothing is known of what it touches."""
    word, _, rest = text.strip().replace("\t", " ").partition(" ")
    mnemonic, conditional = mnemonic_of(word.partition(".")[0])
    rest = _RANGE.sub(_spell_out, rest)
    operands = [operand.strip() for operand in _OPERAND.findall(rest)]
    if mnemonic.kind.loads or mnemonic.kind.stores:
        fields = _memory_access(mnemonic, word, operands)
    else:
        fields = _computation(mnemonic, rest, operands)
    reads = fields.reads | mnemonic.also_reads
    writes = fields.writes | mnemonic.also_writes
    if conditional:
        # What it leaves unchanged passes through it.
        reads |= writes | {"p0" if word.startswith("v") else "flags"}
    return Instruction(
        *(text, mnemonic.name, fields.kind, size, reads, writes),
        *(fields.address, fields.updated, fields.late, fields.shifted, fields.elements),
        conditional,
    )


@dataclass(frozen=True)
class _Fields:
    kind: Kind
    reads: Names
    writes: Names
    address: Names = _NONE
    updated: Names = _NONE
    late: Names = _NONE
    shifted: Names = _NONE
    elements: int = 1


def _spell_out(span: re.Match[str]) -> str:
    return ", ".join(f"{span[1]}{number}" for number in range(int(span[2]), int(span[3]) + 1))


def _registers(*operands: str) -> Names:
    return frozenset(map(_canonical, _REGISTER.findall(",".join(operands))))


def _canonical(name: str) -> str:
    if name[0] in "sd" and name[1:].isdigit():
        return f"q{int(name[1:]) // (4 if name[0] == 's' else 2)}"
    return _ALIASES.get(name, name)


def _memory_access(mnemonic: Mnemonic, word: str, operands: list[str]) -> _Fields:
    kind, elements = mnemonic.kind, 1
    bracket = next((i for i, operand in enumerate(operands) if operand.startswith("[")), None)
    if kind in (Kind.LOAD_LIST, Kind.STORE_LIST):
        on_stack = len(operands) == 1
        data, address = operands[-1:], _registers("sp" if on_stack else operands[0])
        updated = address if on_stack or operands[0].endswith("!") else _NONE
        elements = sum(1 + name.startswith("d") for name in _REGISTER.findall(data[0]))
    elif bracket is None:  # from a label
        data, address, updated = operands[:-1], _NONE, _NONE
    else:
        data, address = operands[:bracket], _registers(*operands[bracket:])
        writes_back = operands[bracket].endswith("!") or bracket < len(operands) - 1
        updated = _registers(operands[bracket].partition(",")[0]) if writes_back else _NONE
    if mnemonic.name in ("ldrd", "strd") or data[0].startswith("d"):
        kind, elements = Kind.LOAD_PAIR if kind.loads else Kind.STORE_PAIR, 2
        if len(data) == 1 and data[0].startswith("r"):
            data = [*data, f"r{int(data[0][1:]) + 1}"]
    elif any(name.startswith("q") for name in address):
        kind = Kind.GATHER if kind.loads else Kind.SCATTER
        elements = 128 // int(re.sub(r"\D", "", word))
    moved = _registers(*data)
    if kind.stores:
        return _Fields(
            kind, address | moved, updated, address, updated, moved - address, _NONE, elements
        )
    # A load that fills only a part of a vector register keeps the rest.
    partial = mnemonic.accumulates or (word.startswith("v") and "q" not in data[0])
    reads = address | (moved if partial else _NONE)
    return _Fields(kind, reads, moved | updated, address, updated, elements=elements)


def _computation(mnemonic: Mnemonic, rest: str, operands: list[str]) -> _Fields:
    kind, results, accumulates = mnemonic.kind, mnemonic.results, mnemonic.accumulates
    if mnemonic.name == "vmov":
        kind, results, accumulates = _vmov(operands)
    elif kind.is_vector and re.search(r"\b[sd]\d", rest):
        kind, accumulates = Kind.FLOAT, True
    elif mnemonic.short_form and len(operands) == 2:
        accumulates = True  # `add r0, r1` means `add r0, r0, r1`
    written, sources = _registers(*operands[:results]), _registers(*operands[results:])
    late = _NONE
    if kind in (Kind.MULTIPLY, Kind.LONG_MULTIPLY) and len(operands) == 4:
        factors = _registers(*operands[results : results + 2])
        late = (written if accumulates else _registers(operands[3])) - factors
    elif kind is Kind.VECTOR_SUM and accumulates:
        late = written
    shifted = _NONE
    if _SHIFTED.search(rest) and len(operands) > 1:
        shifted = _registers(operands[-2])
        if kind is Kind.ALU:
            kind = Kind.SHIFT
            accumulates |= mnemonic.short_form and len(operands) == 3
    reads = sources | (written if accumulates else _NONE)
    return _Fields(kind, reads, written, late=late, shifted=shifted)


def _vmov(operands: list[str]) -> tuple[Kind, int, bool]:
    """The kind, the number of results, and whether it keeps a part of what it writes."""
    in_vectors = [bool(re.match(r"[qds]\d", operand)) for operand in operands]
    if not in_vectors[0]:
        return Kind.FROM_LANES, in_vectors.index(True) if any(in_vectors) else 1, False
    if re.fullmatch(r"q\d+", operands[0]):
        return Kind.VECTOR_MULTIPLY if operands[1].startswith("#") else Kind.VECTOR_ALU, 1, False
    return Kind.TO_LANES, len(operands) // 2, True
