"""Collects what kernels bring along, once each, with the conditions under which it is needed."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import c_type, integer
from mcu_core.stages.kernels import Kernel, KernelLibrary

ALWAYS = ""
_NUMBERS_PER_LINE = {1: 18, 2: 12}
_LINE_BREAK, _LINES_AT_ONCE = ",\n    ", 4096
_BYTE_TEXTS = {value: str(value) for value in range(-128, 256)}  # weights come in millions
_LEADING_INCLUDE = re.compile(r"\s*(#include [^\n]+)")


def condition_of(guards: Iterable[str]) -> str:
    """True where any guard is. A guard is a library's macro, its negation, or ALWAYS."""
    terms = sorted(set(guards))
    if ALWAYS in terms or any(f"!{term}" in terms for term in terms):
        return ALWAYS
    return " || ".join(terms)


def guarded(items: Iterable[tuple[str, Iterable[str]]], separator: str = "\n") -> str:
    """Texts with their guards, grouped under one `#if` for each condition."""
    return "".join(guarded_pieces((([text], guards) for text, guards in items), separator))


def guarded_pieces(
    items: Iterable[tuple[Iterable[str], Iterable[str]]], separator: str
) -> Iterator[str]:
    """The same, for texts that are too large to hold more than once."""
    groups: dict[str, list[Iterable[str]]] = {}
    for pieces, guards in items:
        groups.setdefault(condition_of(guards), []).append(pieces)
    for number, (condition, texts) in enumerate(groups.items()):
        yield ("\n\n" if number else "") + (f"#if {condition}\n" if condition else "")
        for index, pieces in enumerate(texts):
            yield separator if index else ""
            yield from pieces
        yield "\n#endif" if condition else ""


@dataclass
class Constant:
    name: str
    values: Array
    alignment: int = 0  # where its type's own is not enough
    guards: set[str] = field(default_factory=set)
    section: str = ""

    @property
    def is_staged(self) -> bool:
        """Whether it is only copied from, as staging names such constants."""
        return "_stored_" in self.name

    @property
    def declaration(self) -> str:
        return f"const {c_type(self.values.dtype.name)} {self.name}[{self.values.size}]"

    def initializer(self) -> str:
        return "".join(self.initializer_pieces())

    def initializer_pieces(self) -> Iterator[str]:
        count = _NUMBERS_PER_LINE.get(self.values.itemsize, 8)
        size = count * _LINES_AT_ONCE
        yield "{\n    "
        for start in range(0, self.values.size, size):
            yield (_LINE_BREAK if start else "") + _lines(self.values[start : start + size], count)
        yield "\n}"


def _lines(array: Array, count: int) -> str:
    values = array.tolist()
    if array.dtype.kind == "f":
        texts = [value.hex() for value in values]
    elif array.itemsize == 1:
        texts = [_BYTE_TEXTS[value] for value in values]
    else:
        suffix = "u" if array.dtype.kind == "u" else ""
        texts = [integer(value) + suffix for value in values]
    return _LINE_BREAK.join(",".join(texts[i : i + count]) for i in range(0, len(texts), count))


class Parts:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.libraries: dict[str, KernelLibrary] = {}  # by macro
        self.includes: dict[str, set[str]] = {}
        self.declarations: dict[str, set[str]] = {}
        self.sources: dict[str, tuple[str, set[str]]] = {}
        self.constants: dict[tuple[str, bytes], Constant] = {}

    def guard_of(self, library: KernelLibrary) -> str:
        macro = f"{self.prefix}use_{re.sub('[^A-Za-z0-9]', '_', library.name)}".upper()
        while self.libraries.setdefault(macro, library) is not library:
            macro += "_"
        return macro

    def add_kernel(self, kernel: Kernel, guard: str) -> None:
        rest = kernel.declarations
        while include := _LEADING_INCLUDE.match(rest):
            self.includes.setdefault(include[1], set()).add(guard)
            rest = rest[include.end() :]
        if rest.strip():
            self.declarations.setdefault(rest.strip(), set()).add(guard)
        for name, text in kernel.sources.items():
            known, guards = self.sources.setdefault(name, (text, set()))
            if known != text:
                raise ValueError(f"two kernels give different sources named '{name}'")
            guards.add(guard)

    def add_constant(self, role: str, values: Array, guard: str, alignment: int = 0) -> Constant:
        flat = np.ravel(values) if values.size else np.zeros(1, values.dtype)
        key = (flat.dtype.name, hashlib.sha256(flat.tobytes()).digest())
        if key not in self.constants:
            name = f"{self.prefix}constant{len(self.constants)}_{role}"
            self.constants[key] = Constant(name, flat)
        constant = self.constants[key]
        constant.guards.add(guard)
        if alignment > flat.itemsize:
            constant.alignment = max(constant.alignment, alignment)
        return constant
