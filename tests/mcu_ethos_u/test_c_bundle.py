"""The C bundle: its calls of the driver, its memory, and its header."""

import functools
import re
import subprocess

import pytest
import torch
from elftools.elf.elffile import ELFFile
from torch import nn

import mcu_core as mcu
from mcu_core.codegen.layout import BundleLayout
from mcu_core.testing.models import Input
from tests.support import small
from tests.support.ethos_u import U55, U65, U85, assert_same_bytes, partitions, pipeline
from tests.support.stages import Model, draw

IMAGE = Input((1, 3, 32, 32), channels_last=True)
SAMPLES = draw([IMAGE], 2, 5)


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 4, 3))


def around_a_sort():
    def body(m, x):
        features = m.stem(x)
        ordered = features[:, :4].sort(1).values
        return m.head(ordered) + m.skip(features)

    return Model(body, stem=nn.Conv2d(3, 8, 3), head=nn.Conv2d(4, 2, 1), skip=nn.Conv2d(8, 2, 1))


@functools.cache
def built(model=convolutions, target=U55, **options):
    return pipeline(small.seeded(model), IMAGE, target=target, count=8, **options).build


def header(build):
    return build.artifact("c").files["c/model.h"].decode()


def macro(build, name):
    return int(re.search(rf"#define MODEL_{name} (\d+)", header(build))[1])


@pytest.mark.parametrize("target", [U55, U65, U85])
def test_the_firmware_gives_the_references_bytes_in_velas_scratch(target, qemu):
    build = built(target=target)
    assert_same_bytes(build, SAMPLES, ("qemu", "host"))
    (job,) = partitions(build)
    assert 0 <= macro(build, "ARENA_BYTES") - job["scratch_bytes"] < 32
    assert 0 <= macro(build, "NPU_FAST_BYTES") - job["fast_scratch_bytes"] < 32
    assert b"mcu_move" not in build.artifact("c").files["c/model.c"]


def test_without_inexact_passes_the_bytes_are_those_of_cortex_m():
    on_core = built(target="cortex-m55")
    for (x,) in SAMPLES:
        assert torch.equal(built().run(x), on_core.run(x, simulator="reference"))


@pytest.mark.parametrize("core", ["cortex-m55", pytest.param("cortex-m33", marks=pytest.mark.slow)])
def test_layers_between_jobs_run_on_the_host_core(core, qemu):
    build = built(around_a_sort, host_core=core)
    assert_same_bytes(build, SAMPLES)
    assert len(partitions(build)) == 2
    assert f"for {core}" in header(build)
    profile = build.profile("qemu")
    on_npu = sum(layer.estimated_cycles for layer in profile.layers if layer.kernel == "NPU")
    on_host = sum(layer.estimated_cycles for layer in profile.layers if layer.kernel != "NPU")
    assert on_npu == sum(job["cycles"] for job in partitions(build))
    assert profile.estimated_cycles == on_npu + on_host > on_npu


def test_the_host_reads_and_writes_tensors_within_the_jobs_scratch():
    build = built(around_a_sort, host_core="cortex-m55")
    buffers = {x.name: x for x in BundleLayout.of(build.artifact("c")).buffers}
    first, _ = partitions(build)
    scratch = buffers[f"{first['name']} (scratch)"]
    assert scratch.offset % 32 == scratch.nbytes % 32 == 0
    for name in first["outputs"]:
        assert 0 <= buffers[name].offset - scratch.offset <= scratch.nbytes - buffers[name].nbytes


def test_a_budget_for_ram_steers_vela(qemu):
    budget = macro(built(), "ARENA_BYTES") // 2
    build = built(ram=budget)
    assert macro(build, "ARENA_BYTES") <= budget
    assert_same_bytes(build, SAMPLES[:1], ("qemu",))
    with pytest.raises(mcu.McuError, match="does not fit ram=1000"):
        built(ram=1000)


@pytest.mark.parametrize(
    ("defines", "names"),
    [
        ([], [".rodata.ethos_u_payload", ".rodata.ethos_u_weights", ".bss.ethos_u_arena"]),
        (
            [
                '-DMODEL_WEIGHTS_SECTION=".my_ethos_u_flash"',
                '-DMODEL_ARENA_SECTION=".my_ethos_u_ram"',
            ],
            [".my_ethos_u_flash", ".my_ethos_u_ram"],
        ),
    ],
)
def test_it_compiles_cleanly_into_aligned_sections(defines, names, tmp_path, qemu):
    folder = built(target=U65).save(tmp_path / "out") / "c"
    (folder / "main.c").write_text(
        '#include "model.h"\nuint8_t arena[MODEL_ARENA_BYTES] MODEL_IN_ARENA;\n'
    )
    flags = [
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-pedantic",
        "-Werror",
        "-mcpu=cortex-m55",
        "-nostdlib",
        "-r",
    ]
    subprocess.run(
        ["arm-none-eabi-gcc", *flags, *defines, *folder.glob("*.c"), "-o", tmp_path / "all.o"],
        check=True,
    )
    with (tmp_path / "all.o").open("rb") as file:
        sections = {
            x.name: x["sh_addralign"] for x in ELFFile(file).iter_sections() if "ethos_u" in x.name
        }
    assert sections == dict.fromkeys([*names, ".bss.ethos_u_fast"], 32)


@pytest.mark.parametrize(
    ("target", "weights", "settings"),
    [(U55, "OffChipFlash", (2, 3, 0, 1)), (U65, "Dram", (2, 3, 2, 1)), (U85, "Sram", (0, 1, 0, 1))],
)
def test_the_header_states_what_the_memory_mode_needs(target, weights, settings):
    text = header(built(target=target))
    assert re.search(rf"\.rodata\.ethos_u_weights +{weights}\n", text)
    assert tuple(map(int, re.findall(r"NPU_(?:QCONFIG|REGIONCFG_\d)=(\d)", text))) == settings
    assert (".bss.ethos_u_fast" in text) == (target == U65)


@pytest.mark.parametrize("simulator", ["npu", "qemu"])
def test_weights_that_lie_in_sram_count_as_ram(simulator, qemu):
    build = built(target=U85)
    (job,), profile = partitions(build), build.profile(simulator)
    assert profile.ram_bytes >= job["scratch_bytes"] + job["weight_bytes"]
    assert profile.estimated_sram_bytes >= job["scratch_bytes"] + job["weight_bytes"]
    assert not built().profile(simulator).npu_bytes


def test_a_stream_keeps_its_rings_in_both_artifacts(qemu):
    model = nn.Sequential(
        nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 9), nn.Flatten(), nn.Linear(80, 3)
    )
    windows = draw([(1, 4, 20)], 16, 1)
    build = mcu.compile(model.eval(), windows[0], U55, windows, stream=mcu.Stream(2, 2))
    hops = [(hop,) for (x,) in windows[:2] for hop in x.split(2, 2)]
    assert build.artifact("pte")
    assert_same_bytes(build, hops)


def test_only_the_branch_that_is_taken_calls_the_npu(qemu):
    def body(m, x):
        return torch.cond(x.mean() > 0, m.first, m.second, (x,))

    model = Model(body, first=nn.Linear(8, 4), second=nn.Linear(8, 4))
    build = pipeline(model, (1, 8)).build
    assert len(partitions(build)) == 3
    assert_same_bytes(build, [(torch.full((1, 8), x),) for x in (-0.5, 0.5)])
    profile = build.profile("qemu", {"cycles": False})
    assert profile.estimated_cycles < sum(job["cycles"] for job in partitions(build))
