"""The Thumb and Helium mnemonics, sorted into kinds that cost the same."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache


class Kind(Enum):
    ALU = auto()
    SHIFT = auto()
    EXTEND = auto()
    BITFIELD = auto()
    SATURATE = auto()
    SIMD = auto()
    MULTIPLY = auto()
    LONG_MULTIPLY = auto()
    DIVIDE = auto()
    LOAD = auto()
    LOAD_NARROW = auto()
    LOAD_PAIR = auto()
    LOAD_LIST = auto()
    STORE = auto()
    STORE_PAIR = auto()
    STORE_LIST = auto()
    BRANCH = auto()
    LOOP_START = auto()
    LOOP_END = auto()
    IT = auto()
    FLOAT = auto()
    VECTOR_LOAD = auto()
    VECTOR_STORE = auto()
    GATHER = auto()
    SCATTER = auto()
    VECTOR_ALU = auto()
    VECTOR_ROUND = auto()
    VECTOR_NARROW = auto()
    VECTOR_MULTIPLY = auto()
    VECTOR_SUM = auto()
    VECTOR_COMPARE = auto()
    TO_LANES = auto()
    FROM_LANES = auto()
    PREDICATE = auto()
    OTHER = auto()

    def __init__(self, _: int) -> None:
        self.loads = "LOAD" in self.name or self.name == "GATHER"
        self.stores = "STORE" in self.name or self.name == "SCATTER"
        self.is_vector = self.name.startswith("VECTOR")

    # Timing tables are indexed by kind in the scheduler's innermost loop.
    __hash__ = object.__hash__


@dataclass(frozen=True)
class Mnemonic:
    """The first `results` operands are written, and also read if it `accumulates`.

    With a `short_form`, the result may stand for the first source as well.
    """

    kind: Kind
    results: int = 1
    accumulates: bool = False
    short_form: bool = False
    also_reads: frozenset[str] = frozenset()
    also_writes: frozenset[str] = frozenset()
    name: str = ""


_FLAGS, _GE, _P0 = (frozenset([name]) for name in ("flags", "ge", "p0"))
_LANES = "(add|sub)(8|16)|asx|sax"

# These may end in `s`, and then set the flags.
_MAY_SET_FLAGS = {
    "mov|mvn|neg": Mnemonic(Kind.ALU),
    "add|sub|rsb|and|orr|orn|eor|bic": Mnemonic(Kind.ALU, short_form=True),
    "adc|sbc": Mnemonic(Kind.ALU, short_form=True, also_reads=_FLAGS),
    "lsl|lsr|asr|ror": Mnemonic(Kind.SHIFT, short_form=True),
    "rrx": Mnemonic(Kind.SHIFT, also_reads=_FLAGS),
    "mul": Mnemonic(Kind.MULTIPLY, short_form=True),
}

_SCALAR = {
    "movw|adr|clz": Mnemonic(Kind.ALU),
    "addw|subw": Mnemonic(Kind.ALU, short_form=True),
    "movt": Mnemonic(Kind.ALU, accumulates=True),
    "cs(el|inc|inv|neg|et|etm)|cinc|cinv|cneg": Mnemonic(Kind.ALU, also_reads=_FLAGS),
    "cmp|cmn": Mnemonic(Kind.ALU, 0, also_writes=_FLAGS),
    "tst|teq": Mnemonic(Kind.ALU, 0, also_reads=_FLAGS, also_writes=_FLAGS),
    "(asr|lsl|lsr|[su]q?r?sh[lr])l": Mnemonic(Kind.SHIFT, 2, accumulates=True),
    "[su]q?r?sh[lr]": Mnemonic(Kind.SHIFT, accumulates=True),
    "[su]xt(b|h|b16)": Mnemonic(Kind.EXTEND),
    "[su]bfx|rev|rev16|revsh|rbit": Mnemonic(Kind.BITFIELD),
    "[su]xta(b|h|b16)|pkhbt|pkhtb": Mnemonic(Kind.BITFIELD, short_form=True),
    "bfi|bfc": Mnemonic(Kind.BITFIELD, accumulates=True),
    "[su]sat(16)?": Mnemonic(Kind.SATURATE),
    f"qd?(add|sub)|u?q({_LANES})|usada?8": Mnemonic(Kind.SATURATE, short_form=True),
    f"[su]({_LANES})": Mnemonic(Kind.SIMD, short_form=True, also_writes=_GE),
    f"[su]h({_LANES})": Mnemonic(Kind.SIMD, short_form=True),
    "sel": Mnemonic(Kind.SIMD, short_form=True, also_reads=_GE),
    "ml[as]|sm(ul|la)[btw][bt]|sm[ul][as]dx?|smm(ul|la|ls)r?": Mnemonic(
        Kind.MULTIPLY, short_form=True
    ),
    "[su]mull": Mnemonic(Kind.LONG_MULTIPLY, 2),
    "[su]mlal|umaal|smlal[bt][bt]|sml[as]ldx?": Mnemonic(Kind.LONG_MULTIPLY, 2, accumulates=True),
    "[su]div": Mnemonic(Kind.DIVIDE, short_form=True),
    "ldr|ldrd|vldr": Mnemonic(Kind.LOAD),
    "ldrs?[bh]": Mnemonic(Kind.LOAD_NARROW),
    "str[bhd]?|vstr": Mnemonic(Kind.STORE),
    "v?(ldm(ia|db)?|pop)": Mnemonic(Kind.LOAD_LIST),
    "v?(stm(ia|db)?|push)": Mnemonic(Kind.STORE_LIST),
    "b|bl|bx|blx|cbn?z|tb[bh]|wls|wlstp": Mnemonic(Kind.BRANCH, 0),
    "dls|dlstp": Mnemonic(Kind.LOOP_START),
    "le|letp": Mnemonic(Kind.LOOP_END, 0),
    "it[te]*": Mnemonic(Kind.IT, 0, also_reads=_FLAGS),
}

_VECTOR = {
    "vldr[bhwd]": Mnemonic(Kind.VECTOR_LOAD),
    "vld[24][0-3]": Mnemonic(Kind.VECTOR_LOAD, accumulates=True),
    "vstr[bhwd]|vst[24][0-3]": Mnemonic(Kind.VECTOR_STORE),
    "v(q|h|rh)?(add|sub)|vq?(abs|neg)|vabd|vmax|vmin|vand|veor|vorn|vmvn|vmov|vdup|vcl[sz]"
    "|vshl|vshr|vshll[bt]|vmovl[bt]|vrev(16|32|64)|vbrsr|vh?cadd|vorr|vbic": Mnemonic(
        Kind.VECTOR_ALU
    ),
    "vsli|vsri|vmaxa|vmina": Mnemonic(Kind.VECTOR_ALU, accumulates=True),
    "v[id]w?dup": Mnemonic(Kind.VECTOR_ALU, 2, accumulates=True),
    "vpsel": Mnemonic(Kind.VECTOR_ALU, also_reads=_P0),
    "vqr?shl|vrshl|vqshlu|vrshr": Mnemonic(Kind.VECTOR_ROUND),
    "vq?(movu?n|r?shru?n)[bt]|v(max|min)a?v|vabav": Mnemonic(Kind.VECTOR_NARROW, accumulates=True),
    "vmul|vr?mulh|vqr?dmulh|v(qd)?mull[bt]": Mnemonic(Kind.VECTOR_MULTIPLY),
    "vmlas?|vqr?dmlas?h|vqr?dml[as]dhx?": Mnemonic(Kind.VECTOR_MULTIPLY, accumulates=True),
    "vaddv|vml(a|ada|sda)vx?": Mnemonic(Kind.VECTOR_SUM),
    "vaddva|vml(a|ada|sda)vax?": Mnemonic(Kind.VECTOR_SUM, accumulates=True),
    "vaddlv|vr?ml(al|alda|slda)vh?x?": Mnemonic(Kind.VECTOR_SUM, 2),
    "vaddlva|vr?ml(al|alda|slda)vh?ax?": Mnemonic(Kind.VECTOR_SUM, 2, accumulates=True),
    "vcmp": Mnemonic(Kind.VECTOR_COMPARE, 0, also_writes=_P0),
    "vpt[te]*": Mnemonic(Kind.VECTOR_COMPARE, 0, also_writes=_P0),
    "vctp": Mnemonic(Kind.PREDICATE, 0, also_writes=_P0),
    "vpnot": Mnemonic(Kind.PREDICATE, 0, also_reads=_P0, also_writes=_P0),
    "vpst[te]*": Mnemonic(Kind.PREDICATE, 0, also_reads=_P0),
}

# With two operands these change their first in place, as in `vshl.s32 q0, r1`.
_IN_PLACE = re.compile("vq?r?shl|vorr|vbic")
_CONDITION = re.compile("(.+?)(eq|ne|cs|hs|cc|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)")


@cache
def mnemonic_of(word: str) -> tuple[Mnemonic, bool]:
    """For a mnemonic without its width or type. Also says whether it is conditional."""
    if found := _unconditional(word):
        return found, False
    if word.startswith("v") and word[-1] in "te" and (found := _unconditional(word[:-1])):
        return found, True
    if (match := _CONDITION.fullmatch(word)) and (found := _unconditional(match[1])):
        return found, True
    return Mnemonic(Kind.OTHER, 0, name=word), False


def _unconditional(word: str) -> Mnemonic | None:
    for pattern, mnemonic in (_MAY_SET_FLAGS | _SCALAR | _VECTOR).items():
        if re.fullmatch(pattern, word):
            in_place = mnemonic.short_form or bool(_IN_PLACE.fullmatch(word))
            return replace(mnemonic, name=word, short_form=in_place)
    for pattern, mnemonic in _MAY_SET_FLAGS.items():
        if re.fullmatch(f"({pattern})s", word):
            # Only additions and subtractions set all four flags. The others keep some.
            keeps = word[:-1] not in ("add", "sub", "rsb", "neg")
            reads = _FLAGS if keeps else mnemonic.also_reads
            return replace(mnemonic, name=word[:-1], also_reads=reads, also_writes=_FLAGS)
    return None
