"""Chips with an NPU: their memories, their clocks, and the bundle's self-test."""

import ctypes
import subprocess

import numpy as np
import pytest
from torch import nn

from mcu_core import ir
from mcu_core.base.errors import BudgetError
from mcu_core.compiler.fit import fit
from mcu_core.stages.registry import registry
from mcu_core.testing.matrix import Selection
from mcu_core.testing.models import Input
from mcu_simulators.firmware.npu import AttachedNpu
from tests.support.ethos_u import U55, U85, partitions, pipeline, side_by_side
from tests.support.stages import Model

CHIP = """core = "cortex-m55"
npu = "{npu}"
clock_mhz = 200
memories = [
    {{ name = "MRAM", kind = "flash", address = 0, kilobytes = 512 }},
    {{ name = "SRAM", kind = "ram", address = 0x20000000, kilobytes = 26 }},
]
"""


def small_chip(folder, npu):
    (folder / "small.toml").write_text(CHIP.format(npu=npu))
    return str(folder / "small.toml")


def test_a_chips_ram_steers_vela_and_its_clock_gives_the_time(tmp_path, qemu):
    def body(m, x):
        return m.head(m.stem(x).relu()).mean((2, 3)).sort().values

    model = Model(body, stem=nn.Conv2d(3, 32, 3), head=nn.Conv2d(32, 4, 3))
    image = Input((1, 3, 32, 32), channels_last=True)
    profile = pipeline(model, image, target=small_chip(tmp_path, U55)).build.profile("qemu")
    assert profile.ram_bytes <= 26 * 1024 < 30 * 30 * 32
    assert profile.estimated_milliseconds == pytest.approx(profile.estimated_cycles / 200_000)


def test_weights_stay_in_a_chips_flash_or_count_against_its_ram(tmp_path):
    chip = small_chip(tmp_path, U85)
    assert not pipeline(nn.Linear(256, 128), (1, 256), target=chip).build.profile().npu_bytes
    with pytest.raises(BudgetError, match="Use memory_mode=Shared_Sram"):
        _ = pipeline(nn.Linear(256, 128), (1, 256), target=chip, memory_mode="Sram_Only").build


def test_fit_gives_an_integer_model_its_exact_softmax(qemu):
    x, y = ir.Tensor("x", (1, 12), scale=0.1), ir.Tensor("y", (1, 12), "int8", 1 / 256, -128)
    softmax = ir.Softmax(name="op", inputs=(x,), outputs=(y,), **ir.Softmax.parameters(0.1))
    graph, chips = side_by_side([softmax]), [registry().targets["ra8p1"]]
    (rounded,), (exact,) = (fit(graph, chips, {}, keep_bytes) for keep_bytes in (False, True))
    assert (rounded.fits, exact.fits) == (True, True)
    assert exact.estimated_milliseconds > rounded.estimated_milliseconds


_FIRMWARE = """#include <stddef.h>
#include "model_convert.h"
typedef void job(const void *, int, void *, size_t, void *, size_t);
static job *npu;
static uint8_t arena[MODEL_ARENA_BYTES] MODEL_IN_ARENA;
void *ethosu_reserve_driver(void) { return &npu; }
void ethosu_release_driver(void *driver) {}
int ethosu_invoke_v3(void *driver, const void *payload, int size, uint64_t *at, size_t *sizes) {
    npu(payload, size, (void *)at[0], sizes[0], (void *)at[1], sizes[1]);
    return 0;
}
int self_test(job *given) { npu = given; return model_self_test(arena, 0); }
int run(const float *x, float *y) {
    model_quantize_input0(arena, x);
    const int status = model_invoke(arena, 0);
    model_dequantize_output0(arena, y);
    return status;
}
"""


def test_the_self_test_and_the_conversions_go_through_the_npu(tmp_path):
    model = nn.Sequential(nn.Linear(8, 16), nn.Softmax(1))
    build = pipeline(model, (1, 8), target="ra8p1", self_test=True, stage_weights=True).build
    assert len(partitions(build)) == 1
    folder = build.save(tmp_path / "out") / "c"
    (folder / "firmware.c").write_text(_FIRMWARE)
    command = ["cc", "-DMCUFLOW_PORTABLE", "-shared", "-fPIC", "-o", folder / "model.so"]
    subprocess.run([*command, *folder.glob("*.c")], check=True)
    library, npu = (
        ctypes.CDLL(str(folder / "model.so")),
        AttachedNpu(build.artifact("c").details["npu"]),
    )
    job = ctypes.CFUNCTYPE(
        None, ctypes.c_void_p, ctypes.c_int, *[ctypes.c_void_p, ctypes.c_size_t] * 2
    )

    @job
    def simulated(*regions):
        given = map(ctypes.string_at, regions[::2], regions[1::2])
        ctypes.memmove(regions[4], npu.run(*given, 0), regions[5])

    assert library.self_test(job(lambda *regions: None)) == -1
    assert library.self_test(simulated) == 0
    x, y = np.linspace(-1, 1, 8, dtype=np.float32)[None], np.zeros((1, 16), np.float32)
    assert library.run(x.ctypes, y.ctypes) == 0
    np.testing.assert_array_equal(y, build.run(x, simulator="reference"))


def test_an_npu_gets_no_kernel_cases():
    checks = Selection(targets=[U55], cases=["kernel.add", "operator.linear"]).checks()
    assert {check.case for check in checks} == {"operator.linear"}
