"""Registers the shared passes, as any plugin would."""

from mcu_core.passes.dead_channels import RemoveDeadChannels
from mcu_core.passes.expansion import ExpandOperators
from mcu_core.passes.split_state import SplitState
from mcu_core.passes.streaming import StreamWindow
from mcu_core.stages.hooks import hookimpl
from mcu_core.stages.passes import Pass


@hookimpl
def mcu_passes() -> list[Pass]:
    return [ExpandOperators(), SplitState(), RemoveDeadChannels(), StreamWindow()]
