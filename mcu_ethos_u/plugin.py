"""Registers the Ethos-U backend and its targets."""

from typing import Any

from mcu_core import hookimpl
from mcu_core.model.targets import Target
from mcu_core.stages.backend import Backend
from mcu_ethos_u.backend import EthosUBackend
from mcu_ethos_u.targets import TARGETS


@hookimpl
def mcu_backends() -> list[Backend[Any]]:
    return [EthosUBackend()]


@hookimpl
def mcu_targets() -> list[Target]:
    return list(TARGETS)
