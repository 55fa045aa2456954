import pytest

from mcu_core import McuError
from tests.support.firmware import INPUT, assembly, build_of


def counted_loop(laps):
    body = ["ldr r1, [sp]", "ldr r1, [sp]", "mla r1, r1, r1, r1", "subs r0, #1", "bne 1b"]
    return assembly(f"movw r0, #{laps}", "1:", *body)


def profile(build, **options):
    with build.runner("qemu", options) as session:
        return session.runner.profile([INPUT])


@pytest.mark.parametrize(("core", "lap"), [("m3", 9), ("m4", 8), ("m33", 7), ("m7", 3), ("m55", 7)])
def test_a_loop_costs_what_the_model_says(core, lap):
    build = build_of("", counted_loop(1000), counted_loop(4000), target=f"cortex-{core}")
    result = profile(build, clock_mhz=50)
    _, short, long = (layer.estimated_cycles for layer in result.layers)
    assert long - short == 3000 * lap
    assert result.estimated_cycles == sum(layer.estimated_cycles for layer in result.layers)
    assert result.estimated_milliseconds == pytest.approx(result.estimated_cycles / 50_000)
    assert result.clock_mhz == 50


@pytest.mark.parametrize(
    ("core", "body", "lap"),
    [
        ("m0plus", ["ldr r1, [sp]", "muls r1, r1", "subs r0, #1", "bne 1b"], 6),
        ("m55", ["vmul.i32 q0, q1, q1", "vmul.i32 q2, q1, q1", "subs r0, #1", "bne 1b"], 6),
        ("m55", ["vmul.i32 q0, q1, q1", "vadd.i32 q2, q1, q1", "subs r0, #1", "bne 1b"], 5),
    ],
)
def test_each_cores_own_instructions_are_priced(core, body, lap):
    loops = [assembly(f"movs r0, #{laps}", "1:", *body) for laps in (50, 250)]
    _, short, long = profile(build_of("", *loops, target=f"cortex-{core}")).layers
    assert long.estimated_cycles - short.estimated_cycles == pytest.approx(200 * lap, abs=2)


def test_the_log_holds_the_instructions_that_the_board_counts():
    calls_library = "memset(arena, arena[0], 30 + arena[1]);"
    longer_than_a_block = assembly(".rept 1500", "add.w r0, r0, #1", ".endr")
    build = build_of(counted_loop(50000), calls_library, longer_than_a_block)
    with build.runner("qemu") as session:
        runner = session.runner
        logged = runner.layer_costs(runner.request([INPUT]))
        counted = runner.profile([INPUT]).layers
    # The board's count leaves out the call that ends the layer.
    for cost, layer in zip(logged, counted, strict=True):
        assert 0 <= cost.instructions - layer.instructions <= 4


def test_the_estimate_starts_from_the_same_state_and_leaves_it_alone():
    code = f"if (!state[0]++) {counted_loop(1000)} arena[0] = state[0];"
    with build_of(code, state_bytes=4).runner("qemu") as session:
        first, second = (session.runner.profile([INPUT]) for _ in range(2))
        assert session.run_stored([INPUT])[0][0] == 3
    assert first.estimated_cycles > 8000 > 100 > second.estimated_cycles


def test_the_clock_defaults_to_the_targets():
    build = build_of("")
    assert profile(build).clock_mhz == build.target.properties["clock_mhz"]


@pytest.mark.parametrize(
    ("target", "options"), [("cortex-m4", {"cycles": False}), ("cortex-m85", {})]
)
def test_no_estimate_when_declined_or_without_a_timing_model(target, options):
    result = profile(build_of("", target=target), **options)
    assert result.instructions
    assert result.estimated_cycles is result.estimated_milliseconds is None


@pytest.mark.parametrize("clock", [0, -80, "nan", "inf"])
def test_a_senseless_clock_is_refused(clock):
    with pytest.raises(McuError, match="clock_mhz must be positive"):
        profile(build_of(""), clock_mhz=clock)
