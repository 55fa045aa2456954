import pytest

from mcu_simulators.cycles.block_log import count_layers


def disassembled(address):
    return [
        f"{address:#010x}:  2000       movs     r0, #0",
        f"{address + 2:#010x}:  f000 f801  bl       #0x40",
    ]


def raw(address):
    return [f"{address:#010x}:  ", "OBJD-T: 002000f001f8"]


def log(describe, events):
    """Every block has six bytes. "stop" takes the block before it back."""
    lines, seen = [], set()
    for event in events:
        if event == "stop":
            lines.append("Stopped execution of TB chain before 0x7f00 [00000000] f")
            continue
        if event not in seen:
            lines += ["----------------", "IN: f", *describe(event), ""]
            seen.add(event)
        lines.append(f"Trace 0: 0x7f{event:04x} [00800400/{event:08x}/00000110/ff020200] f")
    return [f"{line}\n".encode() for line in lines]


@pytest.mark.parametrize("describe", [disassembled, raw])
def test_only_the_models_own_blocks_count(describe):
    harness = [0x40, 0x80, 0x80, 0x46]
    events = [0x80, 0x10, 0x16, 0x16, "stop", 0x16, *harness, 0x1C, *harness, 0x22, 0x80]
    first, second = count_layers(log(describe, events), entry=0x10, marker=0x40)
    start, loop, end = (0x10, 0x16), (0x16, 0x1C), (0x1C, 0x22)
    assert first == {((0x10, 0x10), start): 1, (start, loop): 1, (loop, loop): 1}
    assert second == {(loop, end): 1}
