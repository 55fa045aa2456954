"""Estimated cycles of the MLPerf Tiny models on every core that has a timing model."""

import sys
from functools import partial

import pytest

import mcu_core as mcu
from mcu_cortex_m.timing import CORES
from tests.benchmarks import comparison
from tests.support import mlperf

_HEADINGS = ["core", "model", "est. cycles", "instructions", "RAM", "flash"]


def lower(name, options):
    import torch

    samples = mlperf.calibration(name)
    example = samples[0]
    if example.dim() == 4:
        example = example.contiguous(memory_format=torch.channels_last)
    return mcu.Pipeline(
        mlperf.model(name), (example,), calibration=samples, options=options
    ).lowered


def main():
    parser = comparison.parser(__doc__, mlperf.NAMES, tuple(CORES))
    parser.add_argument("--backend", choices=("cortex-m", "cmsis-nn"), default="cortex-m")
    parser.add_argument("--keep-dead-channels", action="store_true")
    arguments = parser.parse_args()
    options, folder = {}, arguments.graphs
    if arguments.keep_dead_channels:
        options, folder = {"skip_passes": "dead-channels"}, folder and folder / "whole"
    lowering = partial(lower, options=options)
    graphs = {name: comparison.integer_graph(name, lowering, folder) for name in arguments.model}
    for target in arguments.target:
        rows = []
        for name, graph in graphs.items():
            result = comparison.profile(graph, target, arguments, arguments.backend)
            figures = (result.estimated_cycles, result.instructions, result.ram_bytes)
            rows.append([target, name, *figures, result.flash_bytes])
            if arguments.layers:
                comparison.print_layers(f"{name} on {target}", result)
        comparison.print_table(f"{target}, the {arguments.backend} backend", _HEADINGS, rows)


if __name__ == "__main__":
    try:
        main()
    except (mcu.McuError, pytest.skip.Exception) as error:
        sys.exit(str(error))
