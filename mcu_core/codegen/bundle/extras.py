"""What a bundle offers firmware besides the model: conversions, a self-test and its sections."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from mcu_core.base.arrays import Calibration
from mcu_core.codegen.bundle.parts import Constant
from mcu_core.ir import Graph, Interpreter
from mcu_core.model.memory_format import TensorSpec
from mcu_core.model.targets import Target
from mcu_core.stages.kernels import KernelLibrary

# A model with state is called several times, so that the state counts too.
_CALLS_WITH_STATE = 3
_C_FUNCTION = re.compile(
    r"^(?=(?:static|void|u?int\w*)\b(?![^(]*\binline\b)[^;={}]*\)\s*\n\{)", re.M
)
_TEXT_SECTION = re.compile(r'^( *)\.section \.text\S*, "ax", %progbits$', re.M)


def conversions(specs: Sequence[TensorSpec]) -> list[tuple[int, dict[str, Any]]]:
    """For the tensors with a scale, by position: how C rounds them exactly as Python does."""
    found = []
    for index, spec in enumerate(specs):
        if spec.scale is not None:
            limits, scale = np.iinfo(spec.storage), np.float32(spec.scale)
            low, high = limits.min - spec.zero_point, limits.max - spec.zero_point
            away = spec.halves_away or spec.as_stored
            fields = {
                "count": math.prod(spec.shape),
                "to_steps": f"/ {scale!s}f" if away else f"* {np.float32(1 / spec.scale)!s}f",
                "rounding": f"{low}, {high}, {int(away)}",
            }
            found.append((index, fields))
    return found


def golden_run(graph: Graph, samples: Calibration) -> dict[str, Any]:
    """A calibration sample, or else seeded noise, and what the reference makes of it."""
    if samples:
        inputs = [spec.encode(x) for spec, x in zip(graph.input_specs, samples[0], strict=True)]
    else:
        random = np.random.default_rng(0)
        inputs = [
            # Without a scale it may be an index, for which 0 is valid.
            random.integers(x.limits[0], x.limits[1], x.shape).astype(x.dtype)
            * (spec.scale is not None or x.dtype == "uint8")
            for x, spec in zip(graph.inputs, graph.input_specs, strict=True)
        ]
    reference, calls = Interpreter(graph), _CALLS_WITH_STATE if graph.states else 1
    outputs = [reference.run(inputs) for _ in range(calls)][-1]
    return {
        "calls": calls,
        "input": [Constant(f"input{i}", np.ravel(x)) for i, x in enumerate(inputs)],
        "output": [Constant(f"output{i}", np.ravel(x)) for i, x in enumerate(outputs)],
    }


def slow_path_causes(name: str, library: KernelLibrary, target: Target) -> list[tuple[str, str]]:
    """Each part of a library's condition, and a C string for the compiler to print if it fails."""
    flags = [x for x in target.toolchain.flags if x.startswith("-m")] if target.toolchain else []
    fix = f"Compile with {' '.join(flags)}, or define" if flags else "Define"
    causes = library.requirements or {library.condition: f"{library.condition} does not hold"}
    start = f"{name}: the {library.name} kernels are left out, and slow portable C runs, because"
    return [
        (condition, json.dumps(f"{start} {cause}. {fix} MCUFLOW_PORTABLE to accept that."))
        for condition, cause in causes.items()
    ]


def in_code_section(path: str, text: str, name: str) -> str:
    """The source, with its functions in the section that the user's macro names, if any."""
    macro = f"{name.upper()}_CODE_SECTION"
    if path.endswith(".S"):
        chosen = rf'#ifdef {macro}\n\1.section {macro}, "ax", %progbits\n#else\n\g<0>\n#endif'
        return _TEXT_SECTION.sub(chosen, text)
    return _C_FUNCTION.sub(f"{name.upper()}_IN_CODE ", text) if path.endswith(".c") else text
