"""The scheduler keeps what code does, and the models read instructions rightly."""

import random

import pytest

from mcu_cortex_m.kernels.scheduling import schedule, schedule_block
from mcu_cortex_m.timing import CORES
from mcu_cortex_m.timing.instructions import parse
from tests.support.firmware import INPUT, build_of

M7, M55 = CORES["cortex-m7"], CORES["cortex-m55"]


def scheduled(text, core=M55, **keywords):
    lines = [line.strip() for line in text.split(";")]
    return [line.strip() for line in schedule(lines, core, effort=4, **keywords)]


@pytest.mark.parametrize(
    ("text", "reads", "writes"),
    [
        ("add r0, r1", "r0 r1", "r0"),
        ("adds.w sl, ip, #1", "r12", "r10 flags"),
        ("lsls r0, r1, #1", "r1 flags", "r0 flags"),
        ("movgt r0, r1", "r0 r1 flags", "r0"),
        ("smlal r0, r1, r2, r3", "r0 r1 r2 r3", "r0 r1"),
        ("sel r0, r1, r2", "r1 r2 ge", "r0"),
        ("ldrd r0, r1, [r2], #8", "r2", "r0 r1 r2"),
        ("stmia r0!, {r1-r3}", "r0 r1 r2 r3", "r0"),
        ("vmov q1[2], q1[0], r0, r4", "q1 r0 r4", "q1"),
        ("vmov r0, r1, q1[2], q1[0]", "q1", "r0 r1"),
        ("vmladav.s8 lr, q0, q1", "q0 q1", "lr"),
        ("vmlava.s8 lr, q0, q1", "lr q0 q1", "lr"),
        ("vrshl.s32 q0, r1", "q0 r1", "q0"),
        ("vqmovnt.s32 q0, q1", "q0 q1", "q0"),
        ("vstrbt.32 q0, [r1, #4]!", "q0 r1 p0", "r1"),
        ("vldrw.u32 q0, [r1, q2, uxtw #2]", "r1 q2", "q0"),
    ],
)
def test_what_an_instruction_touches(text, reads, writes):
    instruction = parse(text)
    assert (instruction.reads, instruction.writes) == (set(reads.split()), set(writes.split()))


def test_pipes_alternate():
    text = "vldrw.u32 q0, [r0]; vldrw.u32 q1, [r1]; vadd.i32 q2, q0, q0; vadd.i32 q3, q1, q1"
    assert (M55.cycles(text.split(";")), M55.cycles(scheduled(text))) == (6, 4)


def test_a_load_passes_a_store_only_if_it_is_told_to():
    text = "mul r0, r1, r1; add r0, r0, #1; str r0, [r2]; ldr r3, [r4]; add r3, r3, #1"
    for read_only, passes in (((), False), (("r4",), True)):
        order = scheduled(text, read_only=read_only)
        assert (order.index("ldr r3, [r4]") < order.index("str r0, [r2]")) == passes


@pytest.mark.parametrize("barrier", [".L1:", "bne .L1", "dsb", "pop {r4}", ".balign 4"])
def test_nothing_crosses_a_barrier(barrier):
    text = f"mul r0, r1, r1; add r0, r0, #1; {barrier}; add r2, r2, #1"
    assert scheduled(text) == text.split("; ")


def test_too_few_registers_are_an_error():
    lines = ["vldrw.u32 q20, [r0]", "vldrw.u32 q21, [r1]", "vadd.i32 q0, q20, q21"]
    assert len(schedule_block(lines, M55, pool=("q1", "q2"))) == 3
    with pytest.raises(RuntimeError, match="no register is left"):
        schedule_block(lines, M55, pool=("q1",))


def random_code(rng):
    """It works on r1 to r5, and on the ten words at r0."""
    forms = [
        *("add {}, {}, {}", "eor {}, {}, {}, lsl #3", "mla {}, {}, {}, {}", "adds {}, {}"),
        *("adc {}, {}, {}", "smlad {}, {}, {}, {}", "sxtb16 {}, {}", "movt {}, #77"),
        *("ssub8 {}, {}, {}", "sel {}, {}, {}", "bfi {}, {}, #3, #9", "lsrs {}, {}, #1"),
        *("ldr {}, [r0, #{at}]", "ldrsb {}, [r0, #{at}]", "str {}, [r0, #{at}]"),
        "cmp {}, {}; ite gt; movgt {}, {}; addle {}, {}, #1",
    ]
    drawn = (
        rng.choice(forms).format(
            *(f"r{rng.randint(1, 5)}" for _ in range(6)), at=4 * rng.randrange(10)
        )
        for _ in range(40)
    )
    return "; ".join(drawn)


def test_random_code_gives_the_same_result_in_fewer_cycles():
    rng = random.Random(0)
    texts = [random_code(rng) for _ in range(20)]
    given, ordered = [text.split("; ") for text in texts], [scheduled(text, M7) for text in texts]
    assert sum(map(M7.cycles, ordered)) < 0.95 * sum(map(M7.cycles, given))

    def results(blocks):
        start = ["mov r0, %0", "ldm r0, {r1-r5}", "cmp r1, r2", "ssub8 r1, r1, r2"]
        fold = [
            f"ldr r0, [%0, #{4 * n}]; add r{n}, r{n}, r0; str r{n}, [%0, #{4 * n}]"
            for n in range(1, 6)
        ]
        clobbers = '"r0", "r1", "r2", "r3", "r4", "r5", "cc", "memory"'
        statements = [
            f'__asm__ volatile("{"; ".join([*start, *block, *fold])}" :: "r"(arena) : {clobbers});'
            for block in blocks
        ]
        with build_of(*statements, target="cortex-m7").runner("qemu") as session:
            return session.run_stored([INPUT * 37])[0].tolist()

    assert results(ordered) == results(given)
