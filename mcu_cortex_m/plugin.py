"""Registers the Cortex-M targets, their timing models and the `cortex-m` backend."""

import tomllib
from importlib.resources import files
from typing import Any

from mcu_core import hookimpl
from mcu_core.model.chips import Chip, Memory
from mcu_core.model.targets import Target
from mcu_core.stages.backend import Backend
from mcu_core.stages.timing import TimingModel
from mcu_cortex_m.backend import CortexMBackend
from mcu_cortex_m.targets import TARGETS
from mcu_cortex_m.timing import CORES


@hookimpl
def mcu_targets() -> list[Target]:
    return list(TARGETS)


@hookimpl
def mcu_timing_models() -> list[TimingModel]:
    return list(CORES.values())


@hookimpl
def mcu_chips() -> list[Chip]:
    tables = tomllib.loads(files(__package__).joinpath("chips.toml").read_text("utf-8"))
    return [
        Chip(name, **fields | {"memories": tuple(Memory(**each) for each in fields["memories"])})
        for name, fields in tables.items()
    ]


@hookimpl
def mcu_backends() -> list[Backend[Any]]:
    return [CortexMBackend()]
