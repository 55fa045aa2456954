"""Registers the Ethos-U backend, its targets and its operator."""

from typing import Any

from mcu_core import hookimpl
from mcu_core.model.targets import Target
from mcu_core.stages.backend import Backend
from mcu_core.stages.operator import Operator
from mcu_ethos_u.backend import EthosUBackend
from mcu_ethos_u.foreign.op import OPERATOR
from mcu_ethos_u.targets import TARGETS


@hookimpl
def mcu_backends() -> list[Backend[Any]]:
    return [EthosUBackend()]


@hookimpl
def mcu_operators() -> list[Operator]:
    return [OPERATOR]


@hookimpl
def mcu_targets() -> list[Target]:
    return list(TARGETS)
