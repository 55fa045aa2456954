import dataclasses
import shutil

import pytest

from mcu_core.base.errors import McuError, ModelError
from mcu_core.codegen.flash import flash_of
from mcu_core.codegen.layout import BundleLayout
from mcu_core.compiler.pipeline import build_graph
from mcu_core.stages.kernels import Kernel, KernelLibrary
from mcu_core.testing.kernels import check_graph
from tests.mcu_core.codegen.graphs import Net, bottlenecks, bundle, chain, least_in, small_cnn

on_qemu = pytest.mark.skipif(
    not (shutil.which("arm-none-eabi-gcc") and shutil.which("qemu-system-arm")),
    reason="arm-none-eabi-gcc or qemu-system-arm is not installed",
)


def ram(artifact):
    layout = BundleLayout.of(artifact)
    return layout.arena_bytes + layout.state_bytes


def test_a_ram_budget_that_is_met_already_changes_nothing():
    usual = bundle(small_cnn())
    assert bundle(small_cnn(), ram=ram(usual)).files == usual.files


@pytest.mark.parametrize("budget", [21000, 18000, 15000])
def test_a_tighter_ram_budget_is_met_with_narrower_bands(budget):
    assert 0.8 * budget < ram(bundle(bottlenecks(2), ram=budget)) <= budget


def test_a_refusal_names_the_layer_at_the_peak_and_a_budget_that_works():
    net = Net()
    x = net.linear(net.linear(net.input(1, 8), 8), 3000)
    graph = net.graph(net.linear(net.lookup(net.linear(x, 64)), 4))
    with pytest.raises(ModelError, match=r"ram=2000.* layer 'linear2' \(body\.2: 1x64") as refusal:
        bundle(graph, ram=2000)
    least = least_in(refusal.value)
    assert ram(bundle(graph, ram=least)) == least
    with pytest.raises(ModelError):
        bundle(graph, ram=least - 1)


def test_the_ram_budget_counts_the_state():
    net = Net()
    memory = net.tensor((1, 1024))
    net.keep(memory, y := net.add(net.input(1, 1024), memory))
    with pytest.raises(ModelError, match="arena 1,024 and state 1,024"):
        bundle(net.graph(y), ram=2000)


@pytest.mark.parametrize("option", ["ram", "flash"])
@pytest.mark.parametrize("value", [0, -5])
def test_a_budget_must_be_positive(option, value):
    with pytest.raises(McuError, match=f"{option} must be"):
        build_graph(chain(1), "cortex-m4", options={option: value})


class Greedy(KernelLibrary):
    """Its fast kernels want much scratch."""

    name = "greedy"

    def supports(self, target):
        return True

    def select(self, op, context):
        return Kernel(context.optimize, "", scratch_bytes=9000 * (context.optimize == "speed"))


def test_smaller_kernels_are_tried_before_a_refusal():
    layout = BundleLayout.of(bundle(chain(1, (1, 4, 4, 4)), libraries=[Greedy()], ram=1000))
    assert [layer.kernel for layer in layout.layers] == ["size"]


@on_qemu
@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55"])
def test_tuned_kernels_give_the_reference_bytes_in_bands(target):
    graph, options = bottlenecks(1, (1, 12, 7, 6)), {"ram": 2800}
    layers = BundleLayout.of(build_graph(graph, target, options=options).artifact("c")).layers
    assert len(layers) > 6 and all(layer.library != "portable" for layer in layers)
    check_graph(graph, target, backend_options=options)


@on_qemu
def test_a_flash_budget_counts_what_the_profile_counts():
    graph = chain(2, (1, 6, 6, 16))
    fast = build_graph(graph, "cortex-m4").profile("qemu").flash_bytes
    with pytest.raises(ModelError, match=r"gcc links it.*layer is '\w+' \(body") as refusal:
        build_graph(graph, "cortex-m4", options={"flash": 100})
    least = least_in(refusal.value)
    small = build_graph(graph, "cortex-m4", options={"flash": least})
    assert small.profile("qemu").flash_bytes == least < fast


@on_qemu
@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m3", "cortex-m55"])
def test_without_the_compiler_flash_is_estimated_from_above(target):
    build = build_graph(small_cnn(), target)
    toolchain = build.target.toolchain
    measured = flash_of(build.artifact("c"), toolchain)
    estimated = flash_of(build.artifact("c"), dataclasses.replace(toolchain, compiler="absent-gcc"))
    assert "estimate" in estimated.method and "estimate" not in measured.method
    assert measured.nbytes < estimated.nbytes < 3 * measured.nbytes
