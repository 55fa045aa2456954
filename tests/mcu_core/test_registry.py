import dataclasses
from importlib import metadata
from types import SimpleNamespace
from typing import Literal

import pytest

import mcu_core as mcu
from mcu_core.base.options import parse_options
from mcu_core.stages.registry import Registry, registry


def plugin(*targets):
    return SimpleNamespace(mcu_targets=mcu.hookimpl(lambda: targets))


def target(name):
    return mcu.Target(name, "", "rv32", "example")


def test_every_built_in_plugin_loads_through_its_entry_point():
    known = registry()
    assert known.failures == {}
    assert {"cortex-m", "cmsis-nn", "ethos-u"} <= set(known.backends)
    assert {"reference", "host", "qemu", "fvp", "pte", "tosa", "npu"} <= set(known.simulators)
    assert {"numerical", "topk", "compression", "footprint"} <= set(known.evaluators)


def test_one_name_twice_is_an_error():
    known = Registry()
    known.register(plugin(target("chip")), "first")
    with pytest.raises(mcu.McuError, match="'first' and 'second' both provide the target 'chip'"):
        known.register(plugin(target("chip")), "second")
    with pytest.raises(mcu.McuError, match="Two plugins are named 'first'"):
        known.register(plugin(), "first")


@pytest.mark.parametrize(
    "broken",
    [
        metadata.EntryPoint("broken", "no_such_module", "mcuflow").load,
        lambda: plugin(target("half"), "not a target"),
        lambda: SimpleNamespace(mcu_target=mcu.hookimpl(lambda: [])),
    ],
    ids=["import", "type", "misspelt hook"],
)
def test_a_broken_plugin_is_named_and_spares_the_others(broken):
    known = Registry()
    with pytest.warns(mcu.McuWarning, match="'broken' failed to load"):
        known.load(broken, "broken")
    known.register(plugin(target("chip")), "sound")
    assert list(known.targets) == ["chip"]
    with pytest.raises(mcu.McuError, match=r"Did you mean 'chip'.*'broken' failed to load"):
        known.targets["chp"]


@dataclasses.dataclass(frozen=True)
class Options:
    fast: bool = mcu.option(False, "")
    ram_bytes: int | None = mcu.option(4, "")
    mode: Literal["speed", "size"] = mcu.option("speed", "")


def test_options_take_values_or_their_spellings():
    given = {"fast": "true", "ram-bytes": "12", "mode": "size"}
    assert parse_options(Options, given, "demo") == Options(True, 12, "size")
    assert parse_options(Options, {"ram_bytes": "none"}, "demo").ram_bytes is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mod": 1}, "Did you mean 'mode'"),
        ({"mode": "x"}, "'speed' or 'size'"),
        ({"fast": 7}, "fast"),
    ],
)
def test_bad_options_name_the_fix(given, message):
    with pytest.raises(mcu.McuError, match=message):
        parse_options(Options, given, "demo")


def test_every_public_name_resolves():
    names = set(mcu.__all__) - {"hookimpl"}
    assert {getattr(mcu, name).__name__.rpartition(".")[2] for name in names} == names
