import dataclasses
import gc
import shutil
import subprocess
import tempfile

import numpy as np
import pytest

from mcu_core.base.errors import McuError, MissingToolError, SimulationError
from mcu_core.codegen.layout import BundleLayout, Placement
from mcu_core.stages.registry import registry
from tests.support.firmware import ARENA, INPUT, assembly, build_of

HANG = "while (((volatile uint8_t *)arena)[1]) {}"


@pytest.fixture
def started(monkeypatch, tmp_path):
    """Every process that the test starts. None may outlive it, nor any temporary file."""
    processes = []

    class Recorded(subprocess.Popen):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            processes.append(self)

    folder = tmp_path / "temp, with ü"
    folder.mkdir()
    monkeypatch.setattr(subprocess, "Popen", Recorded)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield processes
    assert all(process.poll() is not None for process in processes)
    assert not list(folder.iterdir())


def with_artifact(build, **changes):
    return dataclasses.replace(
        build, artifacts=(dataclasses.replace(build.artifacts[0], **changes),)
    )


def test_one_process_serves_many_samples(started):
    with build_of("arena[0] += arena[1];").runner("qemu") as session:
        for value in range(100):
            assert session.run(np.full(ARENA, value, np.uint8))[0] == 2 * value
    assert sum("qemu" in process.args[0] for process in started) == 1


def test_a_second_run_compiles_nothing(started):
    build = build_of("arena[0] = 3;")
    build.run(INPUT)
    started.clear()
    assert build.run(INPUT)[0] == 3
    assert [process.args[0] for process in started] == ["qemu-system-arm"]


def test_a_forgotten_runner_ends_its_process(started):
    session = build_of("").runner("qemu")
    assert started[-1].poll() is None
    del session
    gc.collect()


def test_large_tensors_pass_through_the_pipes():
    values = np.random.default_rng(0).integers(0, 256, 700_001, np.uint8)
    np.testing.assert_array_equal(build_of("", arena_bytes=values.size).run(values), values)


def test_state_carries_through_every_kind_of_call():
    with build_of("arena[0] = ++state[4];", state_bytes=5).runner("qemu") as session:
        assert session.run(INPUT)[0] == 1
        session.profile(INPUT)
        session.runner.trace([INPUT])
        assert session.run(INPUT)[0] == 4
        session.reset()
        assert session.run(INPUT)[0] == 1


def test_a_trace_joins_bands_as_each_is_written():
    build = build_of("arena[2] = 50;", "arena[2] = 60;")
    layout = BundleLayout.of(build.artifacts[0])
    layers = tuple(
        dataclasses.replace(layer, outputs=(Placement("t", "arena", 2, 2, start),))
        for layer, start in zip(layout.layers, (0, 2), strict=True)
    )
    build = with_artifact(build, details=dataclasses.replace(layout, layers=layers).as_details())
    with build.runner("qemu") as session:
        assert session.runner.trace([INPUT])["t"].tolist() == [50, 3, 60, 3]


def test_stack_is_the_deepest_write():
    code = assembly("sub sp, #504", "str r0, [sp]", "add sp, #504")
    assert build_of(code).profile("qemu").stack_bytes == 504


def test_flash_counts_what_the_model_pulls_in_and_no_more():
    def flash(code, declarations=""):
        return build_of(code, declarations=declarations).profile("qemu").flash_bytes

    table = "const uint8_t table[5000] = {1, 2};"
    empty = flash("")
    assert empty < 32
    assert flash("", table) == empty
    assert 5000 < flash("arena[0] = table[arena[1]];", table) - empty < 5032
    assert flash("*(uint64_t *)arena /= *(uint64_t *)(arena + 8) + 1;") > empty + 300


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (f"arena[{ARENA}] = 1;", "a write past the end of the arena"),
        ("arena[-1] = 1;", "a write before the start of the arena"),
        ("state[3] = 1;", "a write past the end of the state"),
        ("state[-1] = 1;", "a write before the start of the state"),
        ("arena[0] = *(volatile uint8_t *)0xF0000000;", r"invalid address \(0xf0000000\)"),
        ("((void (*)(void))0xF0000001)();", "a jump to an invalid address"),
        ("volatile char big[70000]; for (int i = 0; i < 70000; i++) big[i] = 0;", "stack overflow"),
        ("if (arena[1]) return 7;", "returned the error status 7"),
        (HANG, "gave no answer for 2 s"),
    ],
)
def test_a_failure_names_its_cause_and_layer(code, message, started):
    with build_of("", code, "", state_bytes=3).runner("qemu", {"timeout": 2}) as session:
        with pytest.raises(SimulationError, match=f"{message}.* in layer 'step1'"):
            session.run(INPUT)
        assert all(process.poll() is not None for process in started)


def test_a_runner_works_again_after_a_failure():
    with build_of("if (arena[1]) return 1; arena[0] = 9;").runner("qemu") as session:
        with pytest.raises(SimulationError):
            session.run(INPUT)
        assert session.run(np.zeros_like(INPUT))[0] == 9


def test_an_unwritten_output_is_noticed():
    build = build_of("memset(arena + 32, 1, 5);", output_start=32)
    with pytest.raises(SimulationError, match="3 of the 8 bytes of output 'after' were never"):
        build.run(INPUT[:32])


def test_the_arena_keeps_nothing_between_calls():
    build = build_of("if (arena[1]) memset(arena + 32, 1, 8);", output_start=32)
    with build.runner("qemu") as session:
        assert session.run(INPUT[:32]).tolist() == [1] * 8
        with pytest.raises(SimulationError, match="never written"):
            session.run(np.zeros(32, np.uint8))


def test_every_value_is_a_valid_output():
    with build_of("memset(arena + 32, arena[0], 8);", output_start=32).runner("qemu") as session:
        for value in range(256):
            assert session.run(np.full(32, value, np.uint8)).tolist() == [value] * 8


@pytest.mark.parametrize("arena_bytes", [5 * 2**20, 4 * 2**20 - 2**16 - 100])
def test_a_model_too_large_for_the_board(arena_bytes):
    with pytest.raises(SimulationError, match=r"too large.*RAM.*mps2-an386"):
        build_of("", arena_bytes=arena_bytes).runner("qemu")


def test_a_header_that_disagrees_with_the_manifest(started):
    build = build_of("")
    files = dict(build.artifacts[0].files)
    files["c/model.h"] = files["c/model.h"].replace(b"ARENA_BYTES 40", b"ARENA_BYTES 36")
    with pytest.raises(SimulationError, match="the manifest says"):
        with_artifact(build, files=files).run(INPUT)


def test_a_compile_error_is_shown():
    with pytest.raises(SimulationError, match=r"(?s)could not compile c/model.c.*nonsense"):
        build_of("nonsense;").run(INPUT)


@pytest.mark.parametrize(
    ("options", "macro"),
    [({"portable": True}, "MCUFLOW_PORTABLE"), ({"compiler": "clang"}, "__clang__")],
)
def test_options_reach_the_compiler(options, macro):
    if not shutil.which(options.get("compiler", "sh")):
        pytest.skip("clang is not installed")
    build = build_of(f"#ifdef {macro}\narena[0] = 1;\n#endif", target="cortex-m85")
    assert (build.run(INPUT)[0], build.run(INPUT, options=options)[0]) == (0, 1)


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"timeout": "nan"}, {"compiler": "no-such-cc"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(McuError, match=next(iter(options))):
        build_of("").run(INPUT, options=options)


def test_a_missing_compiler_names_its_package(monkeypatch):
    build = build_of("")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MissingToolError, match="apt install gcc-arm-none-eabi"):
        build.run(INPUT)
    tools = {tool.name: tool.found for tool in registry().simulators["qemu"].tools()}
    assert tools["arm-none-eabi-gcc"] is tools["qemu-system-arm"] is None


def test_the_users_library_is_linked_and_never_stale(tmp_path, monkeypatch):
    monkeypatch.delenv("MCU_CMSIS_NN", raising=False)
    include = "#include <arm_nnfunctions.h>"
    build = build_of("arena[0] = answer();", declarations=include, requires=["cmsis-nn"])
    with pytest.raises(MissingToolError, match="Set MCU_CMSIS_NN"):
        build.run(INPUT)
    root = tmp_path / "my sdk"
    folder = root / "lib" / "cortex-m4"
    folder.mkdir(parents=True)
    (root / "Include").mkdir()
    (root / "Include" / "arm_nnfunctions.h").write_text("int answer(void);")
    with pytest.raises(MissingToolError, match=r"no libcmsis-nn\.a for cortex-m4"):
        build.run(INPUT, options={"cmsis_nn": root})
    monkeypatch.setenv("MCU_CMSIS_NN", str(root))
    for answer in (41, 42):
        (folder / "a.c").write_text(f"int answer(void) {{ return {answer}; }}")
        for command in ("gcc -mcpu=cortex-m4 -c a.c", "ar rcs libcmsis-nn.a a.o"):
            subprocess.run(f"arm-none-eabi-{command}".split(), cwd=folder, check=True)
        assert build.run(INPUT)[0] == answer
    assert registry().simulators["qemu"].tools()[-1].found == str(root)


def test_the_disassembly_shows_helium():
    build = build_of(assembly("vmladava.s8 r0, q0, q1"), target="cortex-m55")
    assert "vmlava.s8" in registry().simulators["qemu"].disassemble(build).replace("dava", "va")
