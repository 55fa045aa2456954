"""Looks up and checks the arguments of a compile."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mcu_core.base.errors import McuError, unknown_name
from mcu_core.base.options import option_names, parse_options
from mcu_core.model.stream import Stream
from mcu_core.model.targets import Target
from mcu_core.stages.backend import Backend
from mcu_core.stages.context import CompileOptions, Context
from mcu_core.stages.registry import registry


def configure(
    target: str | Target,
    backend: str | Backend[Any] | None,
    name: str,
    options: Mapping[str, Any] | None,
    stream: Stream | None = None,
) -> tuple[Backend[Any], Context]:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,47}", name):
        raise McuError(
            f"The name {name!r} cannot prefix C symbols. Start with a letter, and use at most "
            "48 ASCII letters, digits and underscores."
        )
    if stream is not None and not isinstance(stream, Stream):
        raise McuError(f"stream must be mcu.Stream(axis, hop), not {stream!r}.")
    known = registry()
    core = target if isinstance(target, Target) else known.targets[target]
    stages = backend if isinstance(backend, Backend) else known.backend_for(core, backend)
    quantizers = known.quantizers.values()
    declared = [stages.Options, CompileOptions, *(quantizer.Options for quantizer in quantizers)]
    own, shared, *of_quantizers = _parse_among(declared, options, stages.name)
    if core.chip and hasattr(own, "host_core"):  # A chip decides the core beside its NPU.
        own = replace(own, host_core=core.chip.core)
    if shared.quantizer is not None:
        known.quantizers[shared.quantizer]  # A misspelt name is refused before any work is done.
    return stages, Context(
        core,
        own,
        name,
        known.kernel_libraries_for(core),
        compile_options=shared,
        quantizer_options=dict(zip(known.quantizers, of_quantizers, strict=True)),
        stream=stream,
        chip=core.chip,
    )


def _parse_among(
    declared: list[type[Any]], given: Mapping[str, Any] | None, owner: str
) -> list[Any]:
    """An instance of each options class. An option goes to the first class that declares it."""
    if given is not None and not isinstance(given, Mapping):
        raise McuError(f"The options of {owner} must be a dict, not {type(given).__name__}.")
    rest = {str(key).replace("-", "_"): value for key, value in (given or {}).items()}
    names = [option_names(each) for each in declared]
    for key in rest:
        if not any(key in own for own in names):
            raise McuError(unknown_name(f"{owner} option", key, {x for own in names for x in own}))
    return [
        parse_options(each, {key: rest.pop(key) for key in own if key in rest}, owner)
        for each, own in zip(declared, names, strict=True)
    ]
