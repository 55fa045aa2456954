"""Builds from bare C, for tests of the firmware simulators."""

import numpy as np
import pytest

from mcu_core.base.errors import MissingToolError
from mcu_core.stages.registry import registry
from mcu_core.testing.bundles import Statements, raw_build

ARENA = 40
INPUT = np.arange(ARENA, dtype=np.uint8)


def build_of(*codes, target="cortex-m4", arena_bytes=ARENA, **keywords):
    """Layers are named step0, step1 and so on. Skips where QEMU or the compiler is missing."""
    core = registry().targets[target] if isinstance(target, str) else target
    try:
        raw_build(core, [], 1).choose_simulator("qemu")
    except MissingToolError as error:
        pytest.skip(str(error))
    layers = [Statements(f"step{index}", code) for index, code in enumerate(codes)]
    return raw_build(core, layers, arena_bytes, **keywords)


def assembly(*lines):
    text = "\\n".join([".syntax unified", *lines])
    return f'__asm__ volatile("{text}" ::: "r0", "r1", "cc", "memory");'
