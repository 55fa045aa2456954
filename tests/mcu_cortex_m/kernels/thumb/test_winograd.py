from dataclasses import replace

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.ir.analysis import winograd
from mcu_core.ir.random.weighted import conv2d_of
from mcu_core.stages.kernels import KernelContext
from mcu_core.stages.registry import registry
from mcu_core.testing.kernels import Draw
from mcu_cortex_m.kernels.thumb.plugin import DspKernels
from tests.support.thumb import check, like_trained, same, with_residual


def test_the_matrices_give_the_plain_sums():
    """Both sides are bilinear, so agreeing on all pairs of unit vectors is a proof."""
    found = np.einsum("op,pk,pi->oki", winograd.OUTPUTS, winograd.WEIGHTS, winograd.INPUTS)
    output, tap, source = np.indices(found.shape)
    assert (found == winograd.SCALE * (source == output + tap)).all()


def layers(seed):
    draw = Draw(seed)
    ops = [
        conv2d_of(draw, (1, 4, 32, 16), 16, same(3)),
        conv2d_of(draw, (2, 3, 39, 12), 12, same(3)),
        conv2d_of(draw, (1, 5, 34, 16), 8, ir.Window((3, 3))),
        conv2d_of(draw, (1, 9, 45, 8), 20, ir.Window((5, 3), (2, 1), (1, 3, 2, 0), (2, 1))),
        conv2d_of(draw, (1, 3, 64, 120), 4, same(3)),
        conv2d_of(draw, (1, 1, 64, 12), 48, same(3)),
    ]
    return [*ops, *(with_residual(draw, op) for op in ops[:2])]


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m7"])
@pytest.mark.parametrize("seeds", [[0], pytest.param(range(1, 12), marks=pytest.mark.slow)])
def test_gives_the_references_bytes(target, seeds):
    ops = [op for seed in seeds for op in layers(seed)]
    kernels = check(ops, target).kernels
    assert kernels["dsp_winograd_conv"] >= len(ops) // 2
    assert kernels["dsp_winograd_conv_add"] >= len(ops) // 8


def test_is_chosen_only_where_it_is_clearly_faster_and_its_flash_is_small():
    def chosen(shape, filters, optimize="speed", **fields):
        op = replace(like_trained(conv2d_of(Draw(0), shape, filters, same(3))), **fields)
        context = KernelContext(registry().targets["cortex-m4"], optimize=optimize)
        return "winograd" in DspKernels().select(op, context).name

    assert chosen((1, 32, 32, 16), 16)
    assert chosen((1, 1, 32, 16), 16)
    assert not chosen((1, 32, 32, 16), 16, "size")
    assert not chosen((1, 32, 32, 16), 16, weight_bits=4)
    assert not chosen((1, 16, 16, 32), 32)  # too much flash
    assert not chosen((1, 9, 9, 8), 8)  # a second window for one more pixel
    assert not chosen((1, 32, 32, 4), 4)  # the transforms cost what the products save
