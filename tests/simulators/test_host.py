import dataclasses
import shutil

import numpy as np
import pytest

from mcu_core.base.errors import McuError, MissingToolError, SimulationError
from mcu_core.compiler.pipeline import build_graph
from mcu_core.testing.bundles import Statements, raw_build
from mcu_core.testing.kernels import check_graph
from tests.mcu_core.codegen.graphs import Net, small_cnn

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no host compiler, cc")


@pytest.fixture(scope="module")
def build():
    return build_graph(small_cnn(), "cortex-m55")


def test_a_bundle_with_tuned_kernels_runs_on_its_portable_ones():
    check_graph(small_cnn(), "cortex-m55", simulator="host")


def test_state_carries_over_until_a_reset(build):
    inputs = [Net().values(spec.shape) for spec in build.signature.inputs]
    with build.runner("host") as session:
        first, second = (session.run_stored(inputs)[1] for _ in range(2))
        session.reset()
        assert (session.run_stored(inputs)[1] == first).all() and (first != second).any()


def test_the_profile_has_memory_and_layers_but_no_instructions(build):
    profile = build.profile("host")
    details = build.artifact("c").details
    assert (profile.arena_bytes, profile.state_bytes) == (details["arena_bytes"], 16)
    assert profile.instructions is profile.flash_bytes is profile.stack_bytes is None
    assert sum(layer.macs for layer in profile.layers) == sum(op.macs for op in small_cnn().ops)


def test_a_write_past_the_arena_is_caught_and_its_layer_named(build):
    spill = raw_build(build.target, [Statements("spill", "arena[16] ^= 1;")], 16)
    with spill.runner("host") as session, pytest.raises(SimulationError, match="spill"):
        session.run_stored([np.zeros(16, np.uint8)])


def test_cc_names_the_compiler_and_its_flags(build, monkeypatch):
    monkeypatch.setenv("CC", "cc -DANSWER=42")
    answer = raw_build(build.target, [Statements("answer", "arena[0] = ANSWER;")], 16)
    with answer.runner("host") as session:
        assert session.run_stored([np.zeros(16, np.uint8)])[0][0] == 42


def test_a_missing_compiler_is_named(build, monkeypatch):
    monkeypatch.setenv("CC", "absent-cc -O2")
    with pytest.raises(MissingToolError, match="absent-cc is not on PATH"):
        build.runner("host")
    with pytest.raises(McuError, match="cannot be read"):
        build.runner("host", {"compiler": "cc 'open"})


def test_a_build_without_c_is_declined(build):
    with pytest.raises(McuError, match="no C bundle"):
        dataclasses.replace(build, artifacts=build.artifacts[1:]).runner("host")
