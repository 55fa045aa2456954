"""Targets, options, state and files, through the real Vela and TOSA reference model."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import mcu_core as mcu
from mcu_core.quantizer.qat import prepare_qat
from mcu_core.stages.registry import registry
from mcu_core.testing.models import Input
from mcu_simulators.pte.program import load_program
from tests.support.ethos_u import (
    U55,
    U65,
    U85,
    errors,
    partitions,
    pipeline,
    tosa_counts,
    worst_error,
)
from tests.support.stages import Model, draw

IMAGE = Input((1, 3, 12, 10), channels_last=True)
SYSTEM = """
[System_Config.Mine]
core_clock=100e6
axi0_port=Sram
axi1_port=OffChipFlash
Sram_clock_scale=1.0
OffChipFlash_clock_scale=0.25

[Memory_Mode.Shared]
const_mem_area=Axi1
arena_mem_area=Axi0
cache_mem_area=Axi0
"""


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 3, 2))


def operators(build):
    return set(load_program(build.artifact("pte").files["model.pte"]).operators)


def test_every_npu_size_is_a_target():
    sizes = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
    names = {name for name in registry().targets if name.startswith("ethos")}
    assert names == {f"ethos-{family}-{macs}" for family in sizes for macs in sizes[family]}


@pytest.mark.parametrize("target", [U55, U65, U85])
def test_a_model_is_one_partition_and_nothing_prints(target, capfd):
    compiled = pipeline(small(), IMAGE, target=target)
    assert worst_error(compiled) < 0.03
    assert (len(partitions(compiled.build)), tosa_counts(compiled.build)["CONV2D"]) == (1, 2)
    assert [artifact.kind for artifact in compiled.artifacts][:3] == ["pte", "c", "tosa"]
    program = load_program(compiled.build.artifact("pte").files["model.pte"])
    assert [slot.place for slot in program.inputs] == [None]  # the caller's own buffer
    assert (compiled.build.fallbacks, operators(compiled.build)) == ([], set())
    assert capfd.readouterr() == ("", "")


def test_float_inputs_and_outputs_are_converted_on_the_cpu():
    integer, floats = (pipeline(small(), IMAGE, io=io).build for io in ("int8", "float"))
    assert [spec.storage for spec in (*integer.inputs, *integer.outputs)] == ["int8", "int8"]
    assert [spec.storage for spec in (*floats.inputs, *floats.outputs)] == ["float32", "float32"]
    assert len(operators(floats)) == 2
    assert not floats.fallbacks
    assert any("do not count the CPU" in note for note in floats.profile("tosa").notes)
    (sample,) = draw([IMAGE], 1, 5)
    torch.testing.assert_close(floats.run(*sample), integer.run(*sample))


def test_int16_activations_are_finer():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Tanh(), nn.AvgPool2d(2))
    narrow, wide = (pipeline(model, IMAGE, activations=kind) for kind in ("int8", "int16"))
    assert (wide.build.outputs[0].storage, wide.build.fallbacks) == ("int16", [])
    assert worst_error(wide) < worst_error(narrow) / 2


def test_the_option_weights_decides_the_scales_of_linear_layers():
    def per_channel(**options):
        (op,) = pipeline(nn.Linear(16, 8), (1, 16), **options).lowered.ops
        return op.rescale.per_channel

    assert [per_channel(weights=x) for x in ("auto", "per-channel", "per-tensor")] == [
        False,
        True,
        False,
    ]


def test_linear_weights_share_a_scale_only_where_that_is_harmless():
    uneven = nn.Sequential(nn.Linear(16, 8, bias=False), nn.Linear(8, 4, bias=False))
    with torch.no_grad():
        uneven[0].weight[1:] /= 40
        uneven[1].weight[:, 0] /= 40
    compiled = pipeline(uneven, (1, 16))
    assert compiled.lowered.ops[0].rescale.per_channel
    assert worst_error(compiled) < 0.02


def test_optimizing_for_size_saves_sram():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 4, 3))
    image = Input((1, 3, 32, 32), channels_last=True)
    speed, size = (pipeline(model, image, optimize=goal).build for goal in ("speed", "size"))
    assert size.profile("tosa").arena_bytes < speed.profile("tosa").arena_bytes / 2


def test_a_users_vela_file_and_folders_with_spaces(tmp_path):
    folder = tmp_path / "my böard"
    folder.mkdir()
    (folder / "the system.cfg").write_text(SYSTEM, encoding="utf-8-sig")
    compiled = pipeline(small(), IMAGE, vela_config=folder / "the system.cfg")
    build = mcu.load(compiled.build.save(folder / "the build"))
    assert build.profile("tosa").clock_mhz == 100
    assert (folder / "the build" / "tosa" / "partition_0.tosa").is_file()
    assert str(tmp_path).encode() not in build.artifact("pte").files["model.pte"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_mode": "shared_sram"}, "Did you mean 'Shared_Sram'"),
        ({"system_config": "Ethos_U55_Deep"}, "Did you mean 'Ethos_U55_Deep_Embedded'"),
        ({"host_core": "cortex-m5"}, "Did you mean 'cortex-m55'"),
        ({"on_host": "lstm, sofmax"}, "Did you mean 'softmax'"),
        ({"vela_config": "absent.ini"}, "Cannot read the Vela file absent.ini"),
        ({"vela_config": __file__}, "Cannot read the Vela file"),
        ({"memory_mode": "Dedicated_Sram"}, "does not work .* Change system_config"),
    ],
)
def test_bad_settings_are_errors_and_not_fallbacks(options, message):
    with pytest.raises(mcu.McuError, match=message):
        pipeline(nn.Linear(4, 4), (1, 4), **options).build  # noqa: B018


@pytest.mark.parametrize(
    "sides", [pytest.param((0, 1, 0, 1), marks=pytest.mark.slow), (2, 0, 1, 2)]
)
@pytest.mark.parametrize("groups", [1, 3])
def test_uneven_padding_is_the_convolutions_own(sides, groups):
    model = nn.Sequential(nn.ZeroPad2d(sides), nn.Conv2d(3, 3, 3, 2, groups=groups))
    compiled = pipeline(model, IMAGE)
    assert tosa_counts(compiled.build)["PAD"] == 0
    assert worst_error(compiled) < 0.03


def test_padding_that_is_not_zero_stays():
    compiled = pipeline(nn.Sequential(nn.ConstantPad2d(1, 2.0), nn.Conv2d(3, 3, 3)), IMAGE)
    assert tosa_counts(compiled.build)["PAD"] == 1
    assert worst_error(compiled) < 0.03


def test_tiny_weights_do_not_cost_a_layer_its_bias():
    layer = nn.Conv2d(3, 4, 1)
    with torch.no_grad():
        layer.weight[0], layer.weight[1], layer.bias[:2] = 0, 1e-12, 1.5
    compiled = pipeline(layer, IMAGE)
    assert not compiled.build.fallbacks
    assert worst_error(compiled) < 0.02


def test_camera_bytes_go_to_the_npu_as_they_are():
    model = Model(lambda m, x: m.conv(x.permute(0, 3, 1, 2) / 255), conv=nn.Conv2d(3, 4, 3))
    compiled = pipeline(model, Input((1, 8, 8, 3), "uint8"))
    assert (compiled.build.inputs[0].storage, operators(compiled.build)) == ("uint8", set())
    assert worst_error(compiled) < 0.02


def _delay(model, x):
    oldest = model.older.clone()
    model.older.copy_(model.old)
    model.old.copy_(x)
    return model.mix(torch.cat([oldest, x], 1)), oldest


def _average(model, x):
    model.level.copy_(0.99 * model.level + 0.01 * x)
    return model.mix(model.level)


@pytest.mark.parametrize(
    "model",
    [
        lambda: Model(_delay, older=torch.ones(1, 6), old=-torch.ones(1, 6), mix=nn.Linear(12, 4)),
        lambda: Model(_average, level=torch.full((1, 6), 2.0), mix=nn.Linear(6, 4, bias=False)),
    ],
    ids=["delay_line", "slow_average"],
)
def test_state_starts_right_and_stays_right(model):
    compiled = pipeline(model(), (1, 6), count=256)
    assert not compiled.build.fallbacks
    assert compiled.build.profile("tosa").state_bytes >= 12
    samples = draw([(1, 6)], 200, 2)
    assert max(errors(compiled.build, compiled.model, samples[:3])) < 0.05
    assert max(errors(compiled.build, compiled.model, samples)) < 0.05


@pytest.mark.slow
def test_parallel_stages_do_not_collide():
    """Export is not thread-safe, so the threads start after it."""
    targets = [U55, U85, U55, U85]
    compiles = [pipeline(small(), IMAGE, target=target) for target in targets]
    for compiled in compiles:
        assert compiled.lowered
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda compiled: compiled.artifacts, compiles))
    blobs = [artifacts[0].files["model.pte"] for artifacts in results]
    assert blobs[0] == blobs[2] != blobs[1] == blobs[3]


_COMPILE = """
import sys, torch
from tests.support.ethos_u import pipeline
from tests.support.stages import Model
torch.manual_seed(0)
layers = {name: torch.nn.Linear(8, 8) for name in "abc"}
model = Model(lambda m, x: (m.c(m.a(x).tanh() + m.b(x).sort()[0]), m.a(x) + m.b(x)), **layers)
pipeline(model, (1, 8)).build.save(sys.argv[1])
"""


@pytest.mark.slow
def test_processes_side_by_side_write_the_same_bytes_and_print_nothing(tmp_path, monkeypatch):
    runs = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        command = [
            sys.executable,
            "-W",
            "ignore:After quantization",
            "-c",
            _COMPILE,
            tmp_path / seed,
        ]
        runs.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT))
    assert [(run.communicate()[0], run.returncode) for run in runs] == [(b"", 0)] * 2
    first, second = (
        {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        for root in (tmp_path / "1", tmp_path / "2")
    )
    assert first == second
    assert len(partitions(mcu.load(tmp_path / "1"))) > 1


def test_a_trained_model_keeps_its_learned_ranges():
    samples = draw([IMAGE], 8, 1)
    model = prepare_qat(small(), samples[0]).train()
    for sample in samples:
        model(*sample)
    halved = [(x / 2,) for (x,) in draw([IMAGE], 32, 2)]
    alone, calibrated = (mcu.compile(model.eval(), samples[0], U55, x) for x in (None, halved))
    assert alone.inputs == calibrated.inputs
    assert max(errors(alone, model, samples)) < 0.04


def test_a_wide_concatenation_leaves_other_readers_their_precision():
    def body(m, x):
        scores = x.sigmoid()
        return m.head(scores[:, :4]), torch.cat([scores[:, 4:], 100 * x], 1)

    compiled = pipeline(Model(body, head=nn.Linear(4, 3, bias=False)), (2, 8))
    assert not compiled.build.fallbacks
    assert worst_error(compiled, "npu") < 0.02
