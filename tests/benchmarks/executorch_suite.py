"""Runs the modules and inputs of ExecuTorch's own operator suite through our Tester.

    python -m tests.benchmarks.executorch_suite [--target T]... [--only TEXT]... [--save FILE]

Exits with 1 if any result is wrong, or anything crashes.
"""

import argparse
import copy
import importlib
import itertools
import json
import pkgutil
import sys
import unittest
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mcu_core.base.errors import McuError, ModelError
from mcu_core.base.upstream_logs import upstream_logs_hidden
from mcu_core.model.memory_format import dequantize, quantize
from mcu_core.testing import Tester, Tolerance
from mcu_core.testing.tester import UninformativeCase

SUITE = "executorch.backends.test.suite.operators"
OUTCOMES = ("passed", "passed with a fallback", "refused", "uninformative", "wrong", "crashed")
FAILURES = ("wrong", "crashed")
TOLERANCE = Tolerance(float_steps=8, stage_steps=3)
SAMPLES = 4


def parameter_sets(test):
    choices = []
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize":
            names, values = mark.args[:2]
            names = names.replace(" ", "").split(",") if isinstance(names, str) else names
            rows = [getattr(v, "values", v if len(names) > 1 else [v]) for v in values]
            choices.append([dict(zip(names, row, strict=True)) for row in rows])
    for parts in itertools.product(*choices):
        yield {name: value for part in parts for name, value in part.items()}


def suite_models(only):
    """(name, model, inputs) for each model that the suite hands to its runner."""
    with upstream_logs_hidden():
        package = importlib.import_module(SUITE)
        names = [info.name for info in pkgutil.iter_modules(package.__path__)]
        modules = [importlib.import_module(f"{SUITE}.{name}") for name in names]
    for module in modules:
        for name, test in sorted(vars(module).items()):
            if name.startswith("test_") and callable(test):
                for index, found in enumerate(models_of(test)):
                    label = f"{module.__name__.rpartition('.test_')[2]}/{name}/{index}"
                    if not only or any(text in label for text in only):
                        yield label, *found


def models_of(test):
    found = []
    runner = SimpleNamespace(
        _flow=SimpleNamespace(quantize=False),
        lower_and_run_model=lambda model, inputs, **_: found.append((model, inputs)),
    )
    for parameters in parameter_sets(test):
        torch.manual_seed(0)
        try:
            test(runner, **parameters)
        except (unittest.SkipTest, pytest.skip.Exception):
            continue
    return found


def runs(model, sample):
    try:
        copy.deepcopy(model)(*copy.deepcopy(sample))
    except (RuntimeError, IndexError):
        return False
    return True


def variations(inputs, flip_integers):
    """The suite's own inputs, then the same values shuffled and shrunk, to stay in the domain."""
    generator = torch.Generator().manual_seed(0)

    def vary(x, factor):
        if not isinstance(x, torch.Tensor) or x.dtype == torch.bool:
            return x
        if not x.is_floating_point():
            return x.flip(-1) if flip_integers and factor < 0.85 and x.dim() else x
        shuffled = x.flatten()[torch.randperm(x.numel(), generator=generator)]
        return shuffled.reshape(x.shape) * factor

    factors = torch.linspace(1, 0.7, SAMPLES)[1:].tolist()
    return [tuple(inputs), *(tuple(vary(x, factor) for x in inputs) for factor in factors)]


def on_grid(build, sample):
    """The nearest inputs that the build can represent."""
    specs = iter(build.inputs)

    def snap(x):
        if not isinstance(x, torch.Tensor):
            return x
        spec = next(specs)
        if spec.scale is None or not x.is_floating_point():
            return x
        steps = quantize(x.numpy(), spec.scale, spec.zero_point, spec.grid or spec.storage)
        return torch.from_numpy(dequantize(steps, spec.scale, spec.zero_point)).to(x.dtype)

    return tuple(map(snap, sample))


def judge(model, inputs, target):
    if not runs(model, inputs):
        return "uninformative", "The suite's model fails in plain PyTorch."
    samples = variations(inputs, flip_integers=True)
    if not runs(model, samples[-1]):
        samples = variations(inputs, flip_integers=False)
    tester = Tester(model.eval(), samples[0], target, samples, tolerance=TOLERANCE)
    try:
        build = tester.serialize().check_honesty().build
    except ModelError as error:
        return "refused", str(error)
    try:
        tester.simulate().compare()
    except UninformativeCase:
        raise
    except AssertionError as error:
        if "differs from the float model" not in str(error):
            raise
        # At a step or a pole, rounding the input alone moves the answer. Leave that part out.
        again = Tester(
            model,
            samples[0],
            target,
            samples,
            inputs=[on_grid(build, sample) for sample in samples],
            tolerance=TOLERANCE,
        )
        again.pipeline = tester.pipeline
        again.simulate().compare()
        return OUTCOMES[bool(build.fallbacks)], "on representable inputs"
    return OUTCOMES[bool(build.fallbacks)], ""


def outcome_of(model, inputs, target):
    try:
        return judge(model, inputs, target)
    except UninformativeCase as error:
        return "uninformative", str(error)
    except AssertionError as error:
        return "wrong", str(error)
    except Exception as error:
        refused = isinstance(error, McuError) and "too large" in str(error)
        return "refused" if refused else "crashed", f"{type(error).__name__}: {error}"


def settled_results(path):
    """Outcomes by name and target. Failures are left out, so that they run again."""
    records = map(json.loads, path.read_text().splitlines() if path and path.exists() else ())
    return {(x["name"], x["target"]): x["outcome"] for x in records if x["outcome"] not in FAILURES}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append")
    parser.add_argument("--only", action="append", help="part of a name")
    parser.add_argument("--save", type=Path, help="add a JSON line a result, and resume from them")
    parser.add_argument("--every", type=int, default=1, help="run one model in so many")
    parser.add_argument("--first", type=int, default=0, help="skip so many models first")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    counts = {name: Counter() for name in arguments.target or ("cortex-m55", "ethos-u55-128")}
    settled = settled_results(arguments.save)
    models = itertools.islice(suite_models(arguments.only), arguments.first, None, arguments.every)
    for name, model, inputs in models:
        for target, count in counts.items():
            if (name, target) in settled:
                count[settled[name, target]] += 1
                continue
            outcome, detail = outcome_of(model, inputs, target)
            count[outcome] += 1
            if outcome in FAILURES:
                print(f"{outcome}: {name} on {target}: {detail}", flush=True)
            if arguments.save:
                record = {"name": name, "target": target, "outcome": outcome, "detail": detail}
                with arguments.save.open("a") as file:
                    print(json.dumps(record), file=file)
    for target, count in counts.items():
        print(f"{target}: " + ", ".join(f"{count[outcome]} {outcome}" for outcome in OUTCOMES))
    return any(count[outcome] for count in counts.values() for outcome in FAILURES)


if __name__ == "__main__":
    sys.exit(main())
