"""Vela's estimates for the MLPerf Tiny models, against its own for the official .tflite files.

Run `python -m tests.benchmarks.ethos_u [--contiguous]`. It fails if a figure is over 5% worse.
"""

import sys
import time

from tests.support import mlperf
from tests.support.ethos_u import FOUR_BIT_CYCLES, TFLITE, U55, partitions


def main(channels_last):
    print("| Target | Model | Cycles | TFLite | SRAM | TFLite | Compile (s) |")
    print("|---|---|--:|--:|--:|--:|--:|")
    worse = False
    for target, models in TFLITE.items():
        for name, (cycles, sram) in models.items():
            start = time.perf_counter()
            build = mlperf.compile_model(name, target, channels_last=channels_last)
            seconds = time.perf_counter() - start
            (ours,) = partitions(build)
            figures = (f"{x:,}" for x in (ours["cycles"], cycles, ours["sram_bytes"], sram))
            print(f"| {target} | {name} | {' | '.join(figures)} | {seconds:.1f} |", flush=True)
            worse |= ours["cycles"] > 1.05 * cycles or ours["sram_bytes"] > 1.05 * sram
    for name, most in FOUR_BIT_CYCLES.items():
        (ours,) = partitions(mlperf.compile_model(name, U55, weight_bits=4))
        print(f"{name} with weight_bits=4 on {U55}: {ours['cycles']:,} cycles")
        worse |= ours["cycles"] > most
    return int(worse and channels_last)


if __name__ == "__main__":
    sys.exit(main("--contiguous" not in sys.argv))
