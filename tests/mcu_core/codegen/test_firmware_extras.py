"""What a bundle offers real firmware: a self-test, conversions, sections, staging and messages."""

import ctypes
import dataclasses
import io
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile

from mcu_core import ir
from mcu_core.pipeline import build_graph
from mcu_core.testing.kernels import check_graph
from tests.support.boards import emulated_board, needs_gdb
from tests.support.integer_networks import Network

STRICT = ("-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror")


def graph(**spec):
    net = Network(0, (1, 6, 5, 8))
    plain = net.graph(net.head(net.depthwise(net.conv(net.input, 16, size=3), size=3), False))
    specs = [
        (dataclasses.replace(x, dtype="float32", scale=0.25, zero_point=t.zero_point, **spec),)
        for (x,), (t,) in ((plain.input_specs, plain.inputs), (plain.output_specs, plain.outputs))
    ]
    return dataclasses.replace(plain, input_specs=specs[0], output_specs=specs[1])


def folder_of(tmp_path, target="cortex-m4", **options):
    return build_graph(graph(), target, options=options).save(tmp_path / "out") / "c"


def on_host(folder, text="", *flags):
    (folder / "user.c").write_text(f'#include "model.h"\n{text}')
    command = ["cc", *STRICT, "-DMCUFLOW_PORTABLE", "-shared", "-fPIC", *flags, "-o", "model.so"]
    subprocess.run([*command, *(x.name for x in folder.glob("*.c"))], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "model.so"))


SELF_TEST = """static uint8_t arena[MODEL_ARENA_BYTES] MODEL_IN_ARENA;
int test(void) { return model_self_test(arena, 0); }"""


def test_the_self_test_passes_until_a_weight_is_damaged(tmp_path):
    folder = folder_of(tmp_path, self_test=True)
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    assert on_host(folder, SELF_TEST).test() == 0
    constants = damaged / "model_constants.c"
    constants.write_text(constants.read_text().replace(",-", ","))
    assert on_host(damaged, SELF_TEST).test() == -1


@pytest.mark.parametrize("halves_away", [False, True])
def test_the_conversions_give_pythons_bytes(tmp_path, halves_away):
    model = graph(halves_away=halves_away)
    build = build_graph(model, "cortex-m4")
    text = """#include "model_convert.h"
    static uint8_t arena[MODEL_ARENA_BYTES] MODEL_IN_ARENA;
    int run(const float *x, int8_t *stored, float *y) {
        model_quantize_input0(arena, x);
        __builtin_memcpy(stored, model_input(arena, 0), MODEL_INPUT0_BYTES);
        const int status = model_invoke(arena, 0);
        model_dequantize_output0(arena, y);
        return status;
    }"""
    # Every other value is an exact half, and the ends saturate.
    x = np.resize([*np.arange(-118, 118) / 8, -1e30, 1e30, 40, -40], (1, 6, 5, 8)).astype("f")
    stored, y = np.zeros(x.shape, np.int8), np.zeros((1, 6), np.float32)
    library = on_host(build.save(tmp_path / "out") / "c", text)
    assert library.run(x.ctypes, stored.ctypes, y.ctypes) == 0
    np.testing.assert_array_equal(stored, model.input_specs[0].encode(x))
    np.testing.assert_array_equal(y, build.run(x, simulator="reference")[0])


def test_staged_weights_are_read_only_through_the_users_copy(qemu, tmp_path):
    check_graph(graph(), "cortex-m55", backend_options={"stage_weights": True})
    folder = folder_of(tmp_path, self_test=True, stage_weights=True)
    text = f"""{SELF_TEST}
    #include <string.h>
    size_t copied; int broken;
    void fetch(void *to, const void *from, size_t bytes) {{
        copied += bytes;
        broken ? memset(to, 0, bytes) : memcpy(to, from, bytes);
    }}"""
    library = on_host(folder, text, "-DMODEL_COPY_WEIGHTS=fetch")
    assert library.test() == 0
    weights = sum(op.weights.size for op in graph().ops if isinstance(op, ir.Weighted))
    assert ctypes.c_size_t.in_dll(library, "copied").value > weights
    ctypes.c_int.in_dll(library, "broken").value = 1
    assert library.test() == -1


def linked(folder, *flags, compiler=("arm-none-eabi-gcc",)):
    """The result of compiling and linking the bundle into one relocatable object."""
    sources = [path.name for path in folder.glob("*.[cS]")]
    command = [
        *compiler,
        "-mthumb",
        "-O2",
        *STRICT,
        *flags,
        *sources,
        "-nostdlib",
        "-r",
        "-o",
        "all.o",
    ]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def elf_of(folder):
    return ELFFile(io.BytesIO((folder / "all.o").read_bytes()))


def test_macros_put_code_weights_and_arena_in_sections(qemu, tmp_path):
    folder = folder_of(tmp_path)
    (folder / "user.c").write_text(
        '#include "model.h"\nuint8_t a[MODEL_ARENA_BYTES] MODEL_IN_ARENA;\n'
    )
    parts = {"CODE": ".itcm", "WEIGHTS": ".qspi", "ARENA": ".dtcm"}
    defines = [f'-DMODEL_{part}_SECTION="{name}"' for part, name in parts.items()]
    for portable in ([], ["-DMCUFLOW_PORTABLE"]):
        done = linked(folder, "-mcpu=cortex-m4", *defines, *portable)
        assert done.returncode == 0, done.stderr
        sizes = {x.name: x.data_size for x in elf_of(folder).iter_sections() if x["sh_flags"] & 2}
        assert min(sizes[name] for name in parts.values()) > 200
        # Only small inline helpers that the compiler chose to keep apart may stay behind.
        symbols = elf_of(folder).get_section_by_name(".symtab").iter_symbols()
        public = (x for x in symbols if x["st_info"]["bind"] == "STB_GLOBAL" and x["st_size"])
        assert {elf_of(folder).get_section(x["st_shndx"]).name for x in public} == {*parts.values()}


def test_a_wrong_float_abi_is_reported_without_breaking_the_build(qemu, tmp_path):
    folder = folder_of(tmp_path, "cortex-m55")
    check = '#include "model.h"\ntypedef char check[MODEL_TUNED_KERNELS == TUNED ? 1 : -1];\n'
    (folder / "user.c").write_text(check)
    right = linked(
        folder, "-mcpu=cortex-m55", "-mfloat-abi=hard", "-DTUNED=1", "-DMCUFLOW_REQUIRE_TUNED"
    )
    assert (right.returncode, right.stderr) == (0, "")
    wrong = ("-mcpu=cortex-m55", "-mfloat-abi=soft", "-DTUNED=0")
    slow = linked(folder, *wrong)
    assert slow.returncode == 0
    assert "Helium is off" in slow.stderr and "-mfloat-abi=hard" in slow.stderr
    assert linked(folder, *wrong, "-DMCUFLOW_PORTABLE").stderr == ""
    assert linked(folder, *wrong, "-DMCUFLOW_REQUIRE_TUNED").returncode != 0


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55"])
def test_every_kernel_says_where_its_caller_is(qemu, tmp_path, target):
    folder = folder_of(tmp_path, target)
    done = linked(
        folder, f"-mcpu={target}", "-mfloat-abi=" + ("soft" if "m0" in target else "hard")
    )
    assert done.returncode == 0, done.stderr
    frames = [x for x in elf_of(folder).get_dwarf_info(False).CFI_entries() if isinstance(x, FDE)]
    assert len(frames) == len(list(folder.glob("*.S"))) > 0
    for frame in frames:
        rows = frame.get_decoded().table
        deepest = max(rows, key=lambda row: row["cfa"].offset)
        # The return address is pushed first, and the stack stays aligned to 8.
        assert len(rows) == 1 or (deepest[14].arg == -4 and deepest["cfa"].offset % 8 == 0)


def test_each_build_systems_manifest_lists_the_bundle(tmp_path):
    folder = folder_of(tmp_path, "cortex-m55")
    sources = {path.name for path in folder.glob("*.[cS]")}
    (pack,) = folder.glob("*.pdsc")
    assert {x.get("name") for x in ElementTree.parse(pack).iter("file")} == {*sources, "model.h"}
    assert json.loads((folder / "library.json").read_text())["headers"] == "model.h"
    assert "includes=model.h" in (folder / "library.properties").read_text()
    assert "select FPU" in (folder / "zephyr/Kconfig").read_text()
    assert "kconfig: zephyr/Kconfig" in (folder / "zephyr/module.yml").read_text()


@pytest.mark.parametrize(("chip", "core"), [("stm32f405", "m4"), ("nrf51822", "m0plus")])
def test_gdb_shows_a_backtrace_from_inside_every_kernel(qemu, tmp_path, chip, core):
    gdb, folder = needs_gdb(), folder_of(tmp_path, chip)
    (folder / "user.c").write_text(
        """#include "model.h"
        static uint8_t arena[MODEL_ARENA_BYTES] MODEL_IN_ARENA;
        void application(void) { for (;;) model_invoke(arena, 0); }"""
    )
    flash = {"stm32f405": "0x08000000", "nrf51822": "0"}[chip]
    sources = [path.name for path in folder.glob("*.[cS]")]
    flags = [f"-mcpu=cortex-{core}", "-mthumb", "-O1", "-g", "-nostartfiles", "-eapplication"]
    flags += [f"-Wl,-Ttext={flash},-Tbss=0x20000000"]
    subprocess.run(["arm-none-eabi-gcc", *flags, *sources], cwd=folder, check=True)
    kernels = [path.stem for path in folder.glob("*.S")]
    # Stops before, among and after the instructions that save registers.
    steps = ["continue", "delete", *["backtrace", "stepi"] * 6, "stepi 40", "backtrace"]
    with emulated_board(chip) as options:
        commands = [f"target remote {options['gdb']}", "load", "set $xpsr = 1 << 24"]
        for kernel in kernels:
            commands += ["set $sp = 0x20004000", "set $pc = application", f"break *{kernel}"]
            commands += steps
        (folder / "script").write_text("\n".join(commands))
        command = [gdb, "-nx", "-batch", "-x", "script", "a.out"]
        shown = subprocess.check_output(command, cwd=folder, text=True, timeout=60)
    callers = re.findall(r"^#2 .* application \(", shown, re.MULTILINE)
    assert len(callers) == 7 * len(kernels) > 0, shown
