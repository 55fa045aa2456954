"""The C bundle's calls, against the real library where it is installed."""

import pytest

from mcu_core import ir
from mcu_core.codegen.layout import BundleLayout
from mcu_core.compiler.pipeline import build_graph
from mcu_core.ir.random.weighted import conv2d_of, depthwise_conv2d_of, linear_of
from mcu_core.stages.registry import registry
from mcu_core.testing.kernels import Draw, check_graph, check_kernels
from mcu_cortex_m.cmsis_nn.calls import InstructionSet
from mcu_cortex_m.cmsis_nn.kernels import CmsisNnKernels
from tests.support.cmsis_nn import (
    CORES,
    EDGES,
    graph_of,
    require_library,
    sample,
    softmax_of,
    transposed_of,
)

CALLED = [
    *("conv2d", "depthwise_conv2d", "transpose_conv2d", "linear", "matmul", "add", "mul"),
    *("minimum", "maximum", "softmax", "max_pool", "avg_pool", "reduce_max", "transpose", "pad"),
    *EDGES,
]
WIDE = [
    *("wide_conv2d", "wide_depthwise_conv2d", "wide_linear", "wide_matmul", "wide_max_pool"),
    *("wide_avg_pool", "wide_softmax", "fine_softmax", "wrapping_conv2d"),
]
FAULTS = {
    "misplaced_rows": transposed_of(Draw(0), (1, 4, 4, 8), 4, (4, 4), (2, 2), (1, 1)),
    "scratch_overrun": transposed_of(Draw(1), (2, 1, 9, 4), 4, (1, 1), (1, 2)),
    "grouped_1x1": conv2d_of(Draw(2), (1, 3, 3, 8), 8, ir.Window((1, 1)), groups=2),
    "grouped_1xn": conv2d_of(Draw(3), (1, 1, 9, 8), 8, ir.Window((1, 3)), groups=2),
    "padded_row": conv2d_of(Draw(4), (1, 1, 9, 4), 4, ir.Window((1, 3), padding=(1, 1, 0, 0))),
    "depthwise_edge": depthwise_conv2d_of(
        Draw(5), (1, 4, 4, 4), ir.Window((3, 3), padding=(0, 0, 0, 2))
    ),
    "depthwise_padding": depthwise_conv2d_of(
        Draw(6), (1, 2, 4, 4), ir.Window((2, 2), padding=(3, 3, 0, 0))
    ),
    "long_softmax": softmax_of(512),
}


def check_library(ops, core):
    require_library(core)
    library = CmsisNnKernels(InstructionSet.of(registry().targets[core]))
    return check_kernels(ops, core, library, requires=["cmsis-nn"])


@pytest.mark.parametrize("core", CORES)
def test_every_function_gives_the_references_bytes(core):
    report = check_library([op for kind in CALLED for op in sample(kind, 8)], core)
    assert len([name for name in report.kernels if name.endswith("_s8")]) == 15


@pytest.mark.parametrize("core", CORES)
def test_every_16_bit_function_gives_the_references_bytes(core):
    ops = [op for kind in WIDE for op in sample(kind, 12)] + sample("add", 300) + sample("mul", 300)
    report = check_library([op for op in ops if op.output.dtype == "int16"], core)
    assert len(report.kernels) == 10


@pytest.mark.slow
@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("kind", CALLED)
def test_many_shapes(kind, core):
    assert check_library(sample(kind, 150, seed=1), core).kernels.total() >= 30


@pytest.mark.parametrize("fault", FAULTS)
def test_known_faults_go_to_portable_c_and_around_in_the_pte(fault):
    graph = graph_of([FAULTS[fault]])
    build = build_graph(graph, "cortex-m55", "cmsis-nn")
    assert {layer.library for layer in BundleLayout.of(build.artifact("c")).layers} == {"portable"}
    if fault == "long_softmax":
        assert [(x.artifact, x.operator) for x in build.fallbacks] == [("pte", "softmax")]
    else:
        check_graph(graph, "cortex-m55", "cmsis-nn", simulator="pte")


@pytest.mark.parametrize(("core", "folded"), list(zip(CORES, [True, False, False], strict=True)))
def test_only_helium_takes_kernel_sums(core, folded):
    build = build_graph(graph_of([linear_of(Draw(0), (1, 64), 10)]), core, "cmsis-nn")
    layout = BundleLayout.of(build.artifact("c"))
    assert (layout.requires, layout.layers[0].library) == (("cmsis-nn",), "cmsis-nn")
    assert (b"kernel_sums" in b"".join(build.artifact("c").files.values())) == folded


def test_the_library_serves_no_other_backend():
    build = build_graph(graph_of([linear_of(Draw(0), (1, 64), 10)]), "cortex-m55")
    assert b"arm_nnfunctions" not in b"".join(build.artifact("c").files.values())


def test_without_the_library_the_pte_simulator_runs(monkeypatch):
    monkeypatch.delenv("MCU_CMSIS_NN", raising=False)
    build = build_graph(graph_of([linear_of(Draw(0), (1, 8), 2)]), "cortex-m4", "cmsis-nn")
    assert build.profile().simulator == "pte"
