"""Registers the `cmsis-nn` backend. Its kernel library serves no other backend."""

from typing import Any

from mcu_core import hookimpl
from mcu_core.stages.backend import Backend
from mcu_cortex_m.cmsis_nn.backend import CmsisNnBackend


@hookimpl
def mcu_backends() -> list[Backend[Any]]:
    return [CmsisNnBackend()]
