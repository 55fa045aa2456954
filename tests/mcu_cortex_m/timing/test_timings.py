import pytest

from mcu_core.stages.timing import Disassembled
from mcu_cortex_m.timing import CORES


def cycles(text, core="cortex-m4", size=4):
    block = [Disassembled(line.strip(), size) for line in text.split(";")]
    return CORES[core].cycles_after([], block, jumped=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        # The manuals' own examples.
        ("ldr r0, [r1]; ldr r1, [r2]", 3),
        ("ldr r0, [r1, r2]; str r0, [r3, #20]", 3),
        ("ldr r0, [r1, r2]; str r1, [r3, r2]", 3),
        ("ldr r0, [r1, r5]; ldr r1, [r2]; ldr r2, [r3, #4]", 4),
        ("stmia r0!, {r1, r2, r3, r4, r5, r6, r7, r8}", 9),
        # What does not pipeline.
        ("ldr r0, [r1]; ldrsb r2, [r0, #1]", 4),
        ("ldr r0, [r1]; ldrd r2, r3, [r1]; ldr r4, [r1]", 7),
        ("ldr r0, [r1]; ldmia r2!, {r3, sl, ip}; ldr r4, [r1]", 8),
        ("strb r0, [r1, r2]", 2),
        ("strb r0, [r1], #1", 1),
        # An address that was only just computed.
        ("add r1, r1, #4; ldr r0, [r1]", 4),
        ("add r1, r1, #4; ldmia r1!, {r2, r3}", 5),
        ("cmp r1, #4; ldr r0, [r1]", 3),
        ("add r2, r1, #4; str r2, [r1]", 2),
        # Conditions, and names that only look like them.
        ("ldrhi r0, [r1]; ldrhhi r2, [r1]; strls r0, [r1]", 4),
        ("sdivne r0, r1, r2; smlad r0, r1, r2, r0; bls 100", 9),
        ("vpush {d8-d9}; vldr s0, [r0]; vldr d1, [r0]", 10),
    ],
)
def test_block(text, expected):
    assert cycles(text) == cycles(text, "cortex-m3") == expected


@pytest.mark.parametrize(
    ("name", "on_m3"),
    [("mul", 1), ("mla", 2), ("mls", 2), ("mlsne", 2), ("smull", 4), ("umlal", 5)],
)
def test_multiplies_are_slower_on_m3(name, on_m3):
    assert cycles(f"{name} r0, r1, r2, r3") == 1
    assert cycles(f"{name} r0, r1, r2, r3", "cortex-m3") == on_m3


def test_it_folds_only_onto_a_short_instruction():
    text = "cmp r0, r1; ite gt; movgt r0, r1; movle r1, r0"
    assert (cycles(text, size=2), cycles(text, size=4)) == (3, 4)


@pytest.mark.parametrize(
    ("core", "text", "expected"),
    [
        ("m0plus", "ldr r0, [r1]; str r0, [r2]; muls r0, r1", 5),
        ("m0plus", "ldmia r0!, {r1, r2, r3}; pop {r4, pc}", 8),
        ("m33", "ldr r0, [r1]; add r2, r2, #1; add r3, r0, r0", 3),
        ("m33", "ldr r0, [r1]; add r3, r0, r0", 3),
        ("m7", "smlad r0, r1, r2, r0; ldr r3, [r4]; smlad r0, r1, r2, r0; ldr r5, [r4]", 2),
        ("m7", "smlad r0, r1, r2, r0; smlad r3, r1, r2, r3", 2),
        ("m7", "smlad r0, r1, r2, r0; str r3, [r4]", 2),
        ("m7", "sxtb16 r0, r1; sxtb16 r2, r1", 2),
        ("m7", "ldm r0, {r1, r2, r3}; add r4, r4, #1", 3),
        ("m7", "add r0, r0, #1; add r1, r0, #1", 2),
        ("m55", "vldrw.u32 q0, [r0]; vmladava.s8 r2, q0, q1; vldrw.u32 q0, [r0]", 3),
        ("m55", "vldrw.u32 q0, [r0]; vldrw.u32 q1, [r0]; vldrw.u32 q2, [r0]", 5),
        ("m55", "vmul.i32 q0, q1, q1; vadd.i32 q2, q0, q0", 3),
        ("m55", "vqmovnb.s16 q0, q0; vadd.i32 q2, q0, q0", 4),
        ("m55", "vldrb.u8 q0, [r0, q1]; vldrw.u32 q2, [r0]", 9),
    ],
)
def test_pipelines(core, text, expected):
    assert cycles(text, f"cortex-{core}") == expected
