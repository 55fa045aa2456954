"""The `npu` simulator on builds of the `ethos-u` backend."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import mcu_core as mcu
from mcu_core.stages.registry import registry
from mcu_core.testing.cases import CASES
from mcu_ethos_u.targets import TARGETS
from mcu_simulators.npu.blob import parse_blob
from tests.simulators.npu.tampering import with_field
from tests.simulators.npu.tosa_graph import MAIN_NPUS
from tests.support import mlperf


class TwoPartitions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3)
        self.second = nn.Conv2d(8, 5, 3)

    def forward(self, x):
        x = self.first(x)
        return self.second(x.sort(1).values), x


@pytest.fixture(scope="module")
def samples():
    return list(torch.randn(32, 3, 9, 9, generator=torch.Generator().manual_seed(0)).split(1))


@pytest.fixture(scope="module")
def build(samples):
    torch.manual_seed(0)
    return mcu.compile(TwoPartitions().eval(), (samples[0],), "ethos-u65-256", samples)


def assert_same_as_tosa(build, samples):
    with build.runner("npu") as npu, build.runner("tosa") as tosa:
        for sample in samples:
            inputs = npu.encode([x.numpy() for x in sample])
            np.testing.assert_equal(npu.run_stored(inputs), tosa.run_stored(inputs))


def with_pte(build, **changes):
    """The build without its TOSA or graphs, and with these changes to its .pte artifact."""
    return replace(build, artifacts=(replace(build.artifact("pte"), **changes),))


def with_delegate(build, index, change):
    with build.runner("npu") as session:
        delegate = session.runner.delegate_blobs[index]
    data = build.artifact("pte").files["model.pte"]
    return with_pte(build, files={"model.pte": data.replace(delegate, change(delegate))})


def test_it_is_the_default_and_equals_tosa(build, samples):
    assert build.choose_simulator() == "npu"
    assert_same_as_tosa(build, [(x,) for x in samples[:4]])


def test_it_needs_only_the_pte(build, samples):
    expected = build.run(samples[0], simulator="tosa")
    torch.testing.assert_close(with_pte(build).run(samples[0]), expected, rtol=0, atol=0)


def test_it_traces_and_profiles_like_tosa(build, samples):
    with build.runner("npu") as npu, build.runner("tosa") as tosa:
        inputs = npu.encode([samples[0].numpy()])
        trace = npu.runner.trace(inputs)
        assert len(trace) >= 2
        np.testing.assert_equal(trace, tosa.runner.trace(inputs))
        assert npu.profile() == replace(tosa.profile(), simulator="npu")


def test_it_runs_the_stream_in_the_file(build, samples):
    changed = with_delegate(build, 1, lambda d: with_field(d, "OFM_ZERO_POINT", "value", 99))
    (second, first), (expected_second, expected_first) = (
        each.run(samples[0]) for each in (changed, build)
    )
    assert torch.equal(first, expected_first)
    assert not torch.equal(second, expected_second)


def test_corrupt_weights_are_an_error(build, samples):
    def scramble(delegate):
        constants = parse_blob(delegate).constants
        return delegate.replace(constants, np.random.default_rng(0).bytes(len(constants)))

    with pytest.raises(mcu.McuError, match=r"partition 1 .* OP_CONV at 0x.*weights are corrupt"):
        with_delegate(build, 1, scramble).run(samples[0])


def test_a_stream_for_another_npu_is_refused(build):
    details = copy.deepcopy(dict(build.artifact("pte").details))
    details["npu"]["accelerator"] = "ethos-u65-512"
    with pytest.raises(mcu.McuError, match="it is for ethos-u65-256, not ethos-u65-512"):
        with_pte(build, details=details).runner("npu")


def test_the_disassembly_has_every_partition(build):
    listing = registry().simulators["npu"].disassemble(build)
    assert "; partition 0\n; ethos-u65-256" in listing
    assert "; partition 1\n" in listing
    assert listing.count("OP_STOP") == 2


OTHER_OPTIONS = [
    ("ethos-u55-128", {"memory_mode": "Sram_Only"}),
    ("ethos-u65-256", {"memory_mode": "Shared_Sram"}),
    ("ethos-u85-256", {"memory_mode": "Dedicated_Sram_256KB"}),
    *((target, {"activations": "int16"}) for target in MAIN_NPUS),
    *((target, {"optimize": "size", "channels_last": False}) for target in MAIN_NPUS),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", mlperf.NAMES)
@pytest.mark.parametrize(
    ("target", "options"), [(target.name, {}) for target in TARGETS] + OTHER_OPTIONS, ids=str
)
def test_mlperf_tiny(name, target, options):
    build = mlperf.compile_model(name, target, **options)
    assert_same_as_tosa(build, [(x,) for x in mlperf.calibration(name)[:8]])


@pytest.mark.slow
def test_int16_gates_that_are_slices_stay_on_the_u55():
    """Vela loses a slice's offset where it widens int16 to int32, so the backend copies first."""
    tester = CASES["operator.gru_cell"].tester("ethos-u55-128", activations="int16")
    assert tester.pipeline.build.fallbacks == []
    assert_same_as_tosa(tester.pipeline.build, tester.inputs)
