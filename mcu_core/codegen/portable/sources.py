"""Turns portable C into kernels. In that C, `mcu_` stands for the model's own prefix."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import c_type, identifiers, indent
from mcu_core.ir import Op
from mcu_core.stages.kernels import Kernel, KernelContext

# The feature of a target that has no instruction for the high half of a product.
NARROW_MULTIPLY = "narrow-multiply"


@dataclass(frozen=True)
class Code:
    """Statements that see what `Kernel.call` sees, and the modules of `c/` that they use.

    Loops that are written for one shape get a function of their own, with `own_function`.
    """

    lines: Sequence[str]
    modules: Sequence[str] = ()
    constants: Mapping[str, Array] = field(default_factory=dict)
    overlap: Mapping[int, int] = field(default_factory=dict)
    scratch_bytes: int = 0
    own_function: bool = False
    check: Sequence[str] = ()  # runs first, and may fail the inference


def kernel_from(
    write: Callable[[Any, KernelContext], Code],
) -> Callable[[Any, KernelContext], Kernel]:
    """For `Operator.portable`."""
    return lambda op, context: as_kernel(write(op, context), op, context)


def as_kernel(code: Code, op: Op, context: KernelContext) -> Kernel:
    modules = sorted({*code.modules, *(["compiler"] if code.own_function else [])})
    declarations = [f'#include "mcu_{module}.h"' for module in modules]
    call = "\n".join(code.lines)
    if code.own_function:
        call, definition = _function(code, op)
        declarations += ["", definition]
    return Kernel(
        name=op.kind,
        call=with_prefix("\n".join([*code.check, call]), context.prefix),
        declarations=with_prefix("\n".join(declarations), context.prefix),
        sources=module_sources(modules, context),
        constants=code.constants,
        scratch_bytes=code.scratch_bytes,
        overlap=code.overlap,
    )


def _function(code: Code, op: Op) -> tuple[str, str]:
    """A call and its function, named after its text so that equal layers share it."""
    types = {f"input{i}": f"const {c_type(t.dtype)}" for i, t in enumerate(op.inputs)}
    types |= {f"output{i}": c_type(t.dtype) for i, t in enumerate(op.outputs)}
    types |= {k: f"const {c_type(np.dtype(v.dtype).name)}" for k, v in code.constants.items()}
    types["scratch"] = "void"
    body = "\n".join(indent(code.lines))
    used = identifiers(body)
    names = [name for name in types if name in used]
    rest = f"(\n    {', '.join(f'{types[name]} *{name}' for name in names)})\n{{\n{body}\n}}"
    name = f"mcu_{op.kind}_{hashlib.sha256(rest.encode()).hexdigest()[:10]}"
    return f"{name}({', '.join(names)});", f"static MCU_NOINLINE void {name}{rest}"


def with_prefix(text: str, prefix: str) -> str:
    names = {"mcu_": f"{prefix}portable_", "MCU_": f"{prefix.upper()}PORTABLE_"}
    return re.sub(r"\b(mcu|MCU)_", lambda match: names[match[0]], text)


def module_sources(modules: Iterable[str], context: KernelContext) -> dict[str, str]:
    """The files of these modules, and of those that they include."""
    narrow = NARROW_MULTIPLY in context.target.features
    sources: dict[str, str] = {}
    for module in modules:
        sources |= _module_sources(module, context.prefix, narrow)
    return sources


@cache
def _module_sources(module: str, prefix: str, narrow: bool) -> Mapping[str, str]:
    sources: dict[str, str] = {}
    for name in (f"mcu_{module}.h", f"mcu_{module}.c"):
        file = resources.files(__package__) / "c" / name
        if not file.is_file():
            continue
        text = file.read_text("utf-8").replace("_MULTIPLY 0", f"_MULTIPLY {int(narrow)}")
        sources[with_prefix(name, prefix)] = with_prefix(text, prefix)
        for other in re.findall(r'#include "mcu_(\w+)\.h"', text):
            if other != module:
                sources |= _module_sources(other, prefix, narrow)
    return sources
