import subprocess

import pytest

from mcu_core.base.errors import SimulationError
from mcu_cortex_m.targets import TARGETS
from tests.support.firmware import INPUT, assembly, build_of

NAMES = [target.name for target in TARGETS]
LOAD_COUNT = "uint32_t count; memcpy(&count, arena, 4);"
# Two instructions for each count.
LOOP = '__asm__ volatile(".syntax unified\\n1: subs %0, #1\\n bne 1b" : "+l"(count) :: "cc");'


def counting(count):
    values = INPUT.copy()
    values[:4].view("<u4")[0] = count
    return values


@pytest.mark.parametrize("target", NAMES)
def test_instruction_counts_are_exact(target):
    build = build_of("arena[9]++;", LOAD_COUNT + LOOP, assembly(*["nop"] * 7), target=target)
    with build.runner("qemu", {"cycles": False}) as session:
        base = session.profile(counting(1))
        for count in (2, 3, 4, 5, 6, 7, 1001, 123_457):
            profile = session.profile(counting(count))
            assert profile.instructions - base.instructions == 2 * (count - 1)
            assert profile.layers[1].instructions - base.layers[1].instructions == 2 * (count - 1)
        assert session.profile(counting(1)) == base
    assert base.layers[2].instructions == 7


def test_the_total_is_the_model_alone():
    # Setting the status and returning are two more.
    assert build_of(assembly(*["nop"] * 30)).profile("qemu").instructions == 32


@pytest.mark.parametrize(
    "target",
    [
        "cortex-m4",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("cortex-m0plus", "cortex-m55")),
    ],
)
def test_counts_survive_the_wrap_of_the_counter(target):
    nops = LOOP.replace("1: ", "1: .rept 98\\n nop\\n .endr\\n")
    with build_of(LOAD_COUNT + nops, target=target).runner("qemu", {"cycles": False}) as session:
        base, long = (session.profile(counting(n)).instructions for n in (1, 50_000_001))
    assert long - base == 5_000_000_000


@pytest.mark.parametrize("target", NAMES)
def test_a_fault_names_its_layer_and_function(target):
    crash = f"__attribute__((noinline)) void crash(void) {{ {assembly('udf #0')} }}"
    build = build_of("", "crash();", "", target=target, declarations=crash)
    with pytest.raises(SimulationError, match=r"instruction.* at crash\+0x0 in layer 'step1'"):
        build.run(INPUT)


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m3", "cortex-m33", "cortex-m55"])
def test_interrupts_expose_data_kept_below_the_stack(target):
    hide = assembly(
        *("mov r0, sp", "subs r0, #64", "movs r1, #77", "str r1, [r0]"),
        *("lsls r1, #8", "1: subs r1, #1", "bne 1b"),
    )
    fetch = 'uint32_t *sp; __asm__ volatile("mov %0, sp" : "=l"(sp) :: "memory"); kept = sp[-16];'
    build = build_of(f"uint32_t kept; {hide} {fetch} arena[0] = kept == 77;", target=target)
    assert build.run(INPUT)[0] == 1
    assert build.run(INPUT, options={"interrupts": True})[0] == 0


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55"])
def test_interrupts_leave_sound_code_alone(target):
    code = "for (volatile int i = 0; i < 3001; i++) for (int j = 0; j < 40; j++) arena[j] += j;"
    result = build_of(code, target=target).run(INPUT, options={"interrupts": True})
    assert result.tolist() == [3002 * j % 256 for j in range(40)]


@pytest.mark.parametrize(
    ("target", "clobber"), [("cortex-m0plus", "mov r9, r0"), ("cortex-m55", "vmov.i32 q7, #0")]
)
def test_callee_saved_registers_are_checked(target, clobber):
    with pytest.raises(SimulationError, match="callee-saved register"):
        build_of(assembly(clobber), target=target).run(INPUT)


def test_armv6m_traps_unaligned_access():
    code = "*(volatile uint32_t *)(arena + arena[1]) = 0;"
    assert build_of(code, target="cortex-m3").run(INPUT)[:6].tolist() == [0, 0, 0, 0, 0, 5]
    with pytest.raises(SimulationError, match="unaligned"):
        build_of(code, target="cortex-m0plus").run(INPUT)


@pytest.mark.parametrize("target", TARGETS, ids=NAMES)
def test_features_agree_with_the_compiler(target):
    build_of(target=target)
    command = [target.toolchain.compiler, *target.toolchain.flags, "-dM", "-E", "-"]
    macros = subprocess.run(command, input="", capture_output=True, text=True, check=True).stdout
    for feature, macro in (
        ("thumb2", "__thumb2__"),
        ("dsp", "__ARM_FEATURE_DSP"),
        ("mve", "__ARM_FEATURE_MVE"),
    ):
        assert (feature in target.features) == (macro in macros)
