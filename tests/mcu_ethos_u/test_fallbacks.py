"""What the NPU cannot do runs on the CPU, is listed with its reason, and is still right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mcu_core as mcu
from mcu_core.base.errors import McuWarning
from mcu_core.stages.registry import registry
from mcu_ethos_u.tosa.builder import Builder
from mcu_simulators.pte.program import load_program
from tests.support.ethos_u import U55, U85, assert_same_bytes, partitions, pipeline, worst_error
from tests.support.stages import Model, draw


def test_what_the_npu_lacks_runs_on_the_host_with_the_same_bytes(qemu):
    model = Model(lambda m, x: (y := m.linear(x).tanh(), y.argmax(1)), linear=nn.Linear(8, 200))
    build = pipeline(model, (1, 8)).build
    (fallback,) = build.fallbacks
    assert (fallback.operator, len(partitions(build))) == ("argmax", 1)
    assert "at most 127" in fallback.reason
    assert ".py:" in fallback.source
    assert_same_bytes(build, draw([(1, 8)], 3, 1))
    operators = load_program(build.artifact("pte").files["model.pte"]).operators
    assert all(name.startswith("aten::") for name in operators)


def test_a_layer_that_only_the_c_bundle_has_leaves_out_the_pte(qemu):
    def body(m, x):
        return m.head(torch.fft.rfft(m.stem(x)).abs())

    compiled = pipeline(Model(body, stem=nn.Linear(8, 256), head=nn.Linear(129, 4)), (1, 8))
    build = compiled.build
    assert (build.artifact("pte"), len(partitions(build))) == (None, 2)
    assert build.findings["Left out"][0]["artifact"] == "model.pte"
    assert_same_bytes(build, draw([(1, 8)], 2, 1))
    assert build.profile().ram_bytes > 0


@pytest.mark.parametrize(
    ("name", "model", "shapes"),
    [
        ("conv3d", lambda: nn.Sequential(nn.Conv3d(2, 3, 2), nn.Tanh()), [(1, 2, 4, 4, 4)]),
        (
            "conv2d",
            lambda: Model(lambda m, x, w: F.conv2d(x.tanh(), w)),
            [(1, 3, 6, 6), (4, 3, 3, 3)],
        ),
    ],
)
def test_an_operator_that_only_executorch_has_leaves_out_the_c_bundle(
    name, model, shapes, tmp_path
):
    compiled = pipeline(model(), *shapes)
    with pytest.warns(McuWarning, match=f"no C bundle, because .* have {name}"):
        build = mcu.load(compiled.build.save(tmp_path / "out"))
    assert [x.operator for x in build.fallbacks] == [name]
    assert worst_error(compiled) < 0.03
    assert_same_bytes(build, draw(shapes, 2, 1), ("tosa", "npu"))
    with pytest.raises(mcu.McuError, match=f"no C bundle, because .* have {name}"):
        build.runner("qemu")


@pytest.mark.filterwarnings("ignore:This build has a .pte file but no C bundle")
@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        lambda m, x: x.isclose(x.flip(2), atol=20.5),
        lambda m, x: F.prelu(x, x[0, :, 0, 0] / 64),
    ],
    ids=["one_of_two_results", "mask", "broken_down"],
)
def test_executorchs_kernels_also_serve_rarer_forms(body):
    def distinct(rng):
        """Whole numbers are stored exactly, so that quantization adds no ties."""
        return torch.randperm(72, generator=rng).view(1, 2, 6, 6) - 30.0

    compiled = pipeline(Model(body), distinct)
    assert worst_error(compiled, "npu") < 0.02
    assert_same_bytes(compiled.build, draw([distinct], 2, 2), ("npu",))


def test_operators_that_nothing_can_run_are_listed():
    with pytest.raises(mcu.McuError, match=r"det.* at "):
        _ = pipeline(Model(lambda m, x: torch.linalg.det(x)), (3, 3)).build


def _maximum_of_a_slice():
    return pipeline(Model(lambda m, x: x.tanh()[..., 2:].amax(-1)), (2, 5, 8))


def test_a_stream_that_vela_gets_wrong_is_caught_and_mended(monkeypatch):
    monkeypatch.setattr(Builder, "whole", lambda self, x, *also: x)
    compiled = _maximum_of_a_slice()
    assert not compiled.build.fallbacks
    assert worst_error(compiled, "npu") < 0.02


def test_a_stream_that_stays_wrong_sends_its_layer_to_the_host(monkeypatch):
    monkeypatch.setattr(Builder, "copy", lambda self, x: x)
    compiled = _maximum_of_a_slice()
    (fallback,) = compiled.build.fallbacks
    assert (fallback.operator, "command stream" in fallback.reason) == ("reduce_max", True)
    assert worst_error(compiled, "npu") < 0.02


def test_a_compile_says_if_it_cannot_check_the_streams(monkeypatch):
    monkeypatch.setattr(registry(), "simulators", {})
    with pytest.warns(McuWarning, match="were not checked"):
        _ = pipeline(nn.Linear(4, 4), (1, 4)).build


@pytest.mark.parametrize("target", [U55, pytest.param(U85, marks=pytest.mark.slow)])
def test_a_choice_between_tensors_stays_on_the_npu(target):
    model = Model(lambda m, x, y: torch.where(x > y, x.tanh(), y))
    compiled = pipeline(model, (4, 8), (4, 8), target=target)
    assert not compiled.build.fallbacks
    assert worst_error(compiled, "npu") < 0.15


@pytest.mark.parametrize("fill", [-torch.inf, pytest.param(-1e9, marks=pytest.mark.slow)])
def test_a_mask_from_an_input_still_masks_a_softmax(fill):
    def attend(m, x, present):
        offsets = torch.zeros(4, 6).masked_fill(~present, fill)
        return (3 * x + offsets).softmax(-1), torch.where(present, 3 * x, fill).softmax(-1)

    def mask(generator):
        return (torch.rand(4, 6, generator=generator) < 0.6).index_fill(1, torch.tensor(0), True)

    assert worst_error(pipeline(Model(attend), (4, 6), mask)) < 0.08


def _beside_slices(m, x):
    return (
        x[..., 2:].amax(-1),
        x[:, 1:].amin(1),
        torch.cat([x, x.amax(1, keepdim=True)], 1),
        x[..., 3:7] @ x[:, :4],
    )


def test_patterns_that_vela_miscompiles_are_shielded():
    compiled = pipeline(Model(_beside_slices), (2, 5, 8))
    assert not compiled.build.fallbacks
    assert worst_error(compiled, "npu") < 0.04


@pytest.mark.slow
def test_sums_of_slices_of_one_tensor_stay_on_the_npu():
    model = Model(lambda m, x: (x.diff(), torch.add(*x.chunk(2, 1)), x[..., 1:] + x[..., 1:2]))
    compiled = pipeline(model, (1, 4, 11))
    assert not compiled.build.fallbacks
    assert worst_error(compiled, "npu") < 0.02


@pytest.mark.slow
def test_parts_of_tensors_before_a_maximum_or_a_padded_convolution():
    def body(m, x):
        return x.flip(1).maximum(x.tanh()), m.conv(x[..., 1:]), x[:, 1:].log_softmax(3)

    compiled = pipeline(Model(body, conv=nn.Conv2d(3, 2, 3, padding=1)), (2, 3, 5, 6))
    assert not compiled.build.fallbacks
    assert worst_error(compiled, "npu") < 0.03


@pytest.mark.slow
def test_max_pools_whose_last_window_ceil_mode_drops():
    def body(m, x):
        return F.max_pool2d(x, 2, 3, 1, ceil_mode=True), F.max_pool2d(x[..., 1:], 2, 3, 0, 1, True)

    compiled = pipeline(Model(body), (2, 3, 6, 8))
    assert not compiled.build.fallbacks
    assert worst_error(compiled, "npu") < 0.02


@pytest.mark.parametrize("io", ["int8", pytest.param("float", marks=pytest.mark.slow)])
def test_indices_in_a_float_input_are_not_rounded(io, qemu):
    model = Model(
        lambda m, x: m.table(x[:, 0].long()) * x[:, 1:].tanh(), table=nn.Embedding(900, 4)
    )

    def row(rng):
        token = torch.randint(900, (3, 1), generator=rng)
        return torch.cat([token, torch.randn(3, 4, generator=rng)], 1)

    compiled = pipeline(model, row, io=io)
    assert worst_error(compiled, "npu") < 0.03
    assert_same_bytes(compiled.build, draw([row], 2, 2))


def test_calls_that_differ_in_scale_or_alpha_are_not_merged():
    def body(m, x):
        return F.elu(x), F.elu(x, 0.9), x.sigmoid(), torch.cat([x.sigmoid(), 3 * x], 1)

    compiled = pipeline(Model(body), (2, 8))
    assert not compiled.build.fallbacks
    assert worst_error(compiled, "npu") < 0.02


def test_a_mask_that_is_broadcast():
    model = Model(lambda m, x, mask: x.masked_fill(mask, 1.0))
    compiled = pipeline(model, (4, 8), lambda rng: torch.rand(8, generator=rng) > 0.5)
    assert worst_error(compiled, "npu") < 0.02


@pytest.mark.parametrize("target", [U55, pytest.param(U85, marks=pytest.mark.slow)])
def test_a_threshold_is_exact_on_every_level(target):
    def body(m, x):
        return [f(x, limit) for f in (torch.gt, torch.ge) for limit in (0.5, 1.0, -0.7)]

    build = pipeline(Model(body), (256,), target=target).build
    (spec,) = build.inputs
    levels = (torch.arange(-128, 128) - spec.zero_point) * spec.scale
    assert all(map(torch.equal, build.run(levels), body(None, levels)))


def test_infinity_is_refused_with_its_line():
    with pytest.raises(mcu.McuError, match=r"'log' \(\w+.py:\d+.*infinity"):
        pipeline(Model(lambda m, x: x.relu().log()), (1, 8)).build  # noqa: B018


def test_a_recurrent_layer_too_long_to_unroll_is_a_loop_in_both_artifacts(qemu):
    def body(m, x):
        return m.short(m.long(x)[0][-2:])[0]

    model = Model(body, long=nn.LSTM(4, 8), short=nn.GRU(8, 3))
    compiled = pipeline(model, (9, 1, 4), unroll_steps=10)
    (fallback,) = compiled.build.fallbacks
    assert (fallback.operator, "unroll_steps" in fallback.reason) == ("lstm", True)
    assert [artifact.kind for artifact in compiled.artifacts][:2] == ["pte", "c"]
    assert_same_bytes(compiled.build, draw([(9, 1, 4)], 2, 1))


def test_a_rounded_quotient_of_floats_compiles_even_where_it_is_whole():
    def multiples(rng):
        return 0.9 * torch.randint(-100, 100, (4, 8), generator=rng)

    model = Model(lambda m, x, y: (x // y, torch.div(x, y, rounding_mode="trunc")))
    compiled = pipeline(model, multiples, lambda rng: torch.full((4, 8), 1.8))
    assert not compiled.build.fallbacks
    assert worst_error(compiled, "npu") < 0.03
