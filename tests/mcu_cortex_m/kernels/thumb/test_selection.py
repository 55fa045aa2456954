import re
from pathlib import Path

import pytest

from mcu_core import ir
from mcu_core.ir.random.weighted import depthwise_conv2d_of, linear_of
from mcu_core.stages.kernels import KernelContext
from mcu_core.stages.registry import registry
from mcu_core.testing.kernels import Draw
from mcu_cortex_m.kernels.thumb import selection
from tests.support.thumb import check, same


def kernel_for(op, target="cortex-m4"):
    core = registry().targets[target]
    offers = (x.select(op, KernelContext(core)) for x in registry().kernel_libraries_for(core))
    return next(filter(None, offers), None)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("cortex-m3", "thumb2_linear"),
        ("cortex-m33", "dsp_linear"),
        ("cortex-m0plus", "thumb1_linear"),
    ],
)
def test_a_core_gets_the_best_library_that_it_can_run(target, name):
    kernel = kernel_for(linear_of(Draw(0), (1, 640), 8), target)
    assert (kernel and kernel.name) == name


def test_memory_that_the_planner_is_promised():
    draw = Draw(0)
    assert kernel_for(linear_of(draw, (1, 640), 8)).scratch_bytes == 0
    assert kernel_for(linear_of(draw, (30, 16), 16)).overlap == {0: 0}
    depthwise = kernel_for(depthwise_conv2d_of(draw, (1, 24, 24, 8), same(3)))
    # A row and a pixel of the window, and a tile of six outputs.
    assert (depthwise.scratch_bytes, depthwise.overlap) == (0, {0: (24 + 1 + 6) * 8})


def test_the_manuals_example(monkeypatch):
    manual = (Path(__file__).parents[4] / "docs/internals/kernels.md").read_text()
    example = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], example)
    monkeypatch.setattr(selection, "select", example["maximum"])
    a, b, c = (ir.Tensor(name, (5, 8)) for name in "abc")
    report = check([ir.Maximum(name="op", inputs=(a, b), outputs=(c,))], "cortex-m4")
    assert report.kernels == {"dsp_maximum": 1}
