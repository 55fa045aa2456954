"""Compile time of the example models, and how time and memory grow with depth.

Run `python -m tests.benchmarks.compile_time`. Times are CPU seconds after imports. It fails if
the median is 2 s or more.
"""

import multiprocessing
import re
import resource
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn

import mcu_core as mcu
from mcu_core.testing.models import CASES, samples
from mcu_core.testing.models.cases import conv_bn, fit, pooled_head
from tests.support.stages import Model, draw

TARGET = "cortex-m55"


def seconds(model, calibration):
    start = time.process_time()
    mcu.compile(model, calibration[0], TARGET, calibration)
    return time.process_time() - start


def warm_up():
    """Some imports happen only during the first compile."""
    seconds(CASES["resnet"]()[0], samples("resnet", 16, 0))


def residual(*layers):
    return Model(lambda m, x: x + m.body(x), body=nn.Sequential(*layers))


def deep(layers):
    blocks = (residual(conv_bn(8, 8), conv_bn(8, 8, act=nn.Identity)) for _ in range(layers // 2))
    return nn.Sequential(*blocks), (1, 8, 16, 16)


def mobilenet_v2():
    layers, width = [conv_bn(3, 32, 3, 2, act=nn.ReLU6)], 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for outputs, count, first_stride in stages:
        for stride in [first_stride] + [1] * (count - 1):
            hidden = width * (1 if outputs == 16 else 6)
            block = [conv_bn(width, hidden, 1, act=nn.ReLU6)] if hidden > width else []
            block += [conv_bn(hidden, hidden, 3, stride, hidden, nn.ReLU6)]
            block += [conv_bn(hidden, outputs, 1, act=nn.Identity)]
            layers += [residual(*block)] if width == outputs else block
            width = outputs
    head = [conv_bn(width, 1280, 1, act=nn.ReLU6), pooled_head(1280, 1000)]
    return nn.Sequential(*layers, *head), (1, 3, 224, 224)


def peak_mebibytes():
    """Linux's `ru_maxrss` would start at the peak of the process that started this one."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(make, *arguments):
    """Seconds, and how far the compile raises the process's peak memory."""
    torch.manual_seed(0)
    model, shape = make(*arguments)
    calibration = draw([shape], 32, 0)
    fit(model.eval(), [torch.cat([x for (x,) in calibration[:4]])])
    before = peak_mebibytes()
    return seconds(model, calibration), peak_mebibytes() - before


def bytes_per_weight():
    """How far compiling one layer of 17 million weights raises the peak, beyond the model's own."""
    seconds(nn.Linear(8, 8), draw([(1, 8)], 16, 0))
    model, calibration = nn.Linear(4096, 4096), draw([(1, 4096)], 32, 0)
    before = peak_mebibytes()
    seconds(model, calibration)
    return (peak_mebibytes() - before) * 2**20 / model.weight.numel()


def main():
    torch.set_num_threads(1)
    warm_up()
    large = {"30 layers": (deep, 30), "300 layers": (deep, 300), "MobileNetV2": (mobilenet_v2,)}
    print("| Model, 32 samples | CPU time (s) | Added peak memory (MiB) |\n|---|--:|--:|")
    for name, arguments in large.items():
        with multiprocessing.get_context("fork").Pool(1) as pool:  # each has its own peak
            spent, memory = pool.apply(measure, arguments)
        print(f"| {name} | {spent:.1f} | {memory:.0f} |", flush=True)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(f"\nAdded peak memory for each weight: {pool.apply(bytes_per_weight):.0f} bytes")
    times = {name: seconds(CASES[name]()[0], samples(name, 256, 0)) for name in CASES}
    median, slowest = statistics.median(times.values()), max(times, key=times.get)
    print(f"\n{len(times)} models, 256 samples: median {median:.2f} s, ", end="")
    print(f"slowest {slowest} {times[slowest]:.2f} s")
    return int(median >= 2)


if __name__ == "__main__":
    sys.exit(main())
