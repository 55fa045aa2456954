"""Classification accuracy of the float model and of the target."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError, unknown_name
from mcu_core.base.options import option
from mcu_core.data.fitting import batch_size
from mcu_core.evaluators.trial import Trial, baseline_note
from mcu_core.model.memory_format import TensorSpec
from mcu_core.results.comparisons import top_indices
from mcu_core.stages.evaluator import Evaluation, Evaluator

if TYPE_CHECKING:
    from mcu_core.runtime.build import Build

_MAX_CLASSES = 5000


@dataclass(frozen=True)
class TopKOptions:
    output: str | None = option(
        None, "the output with class scores; by default the first that fits"
    )
    min_top1: float | None = option(None, "fail below this top-1 accuracy, as a share of 1")
    max_drop: float | None = option(None, "fail if top-1 falls this far below float's, as a share")


class _Tally:
    def __init__(self, classes: int) -> None:
        self._confusion = np.zeros((classes, classes), np.int64)
        self._top5 = 0

    def add(self, scores: Array, labels: Array) -> Array:
        best = top_indices(scores.reshape(-1, len(self._confusion))[: len(labels)], 5)
        np.add.at(self._confusion, (labels, best[:, 0]), 1)
        self._top5 += int((best == labels[:, None]).any(axis=1).sum())
        return best[:, 0]

    def figures(self) -> dict[str, Any]:
        total = int(self._confusion.sum())
        return {
            "top1": int(self._confusion.trace()) / total,
            "top5": self._top5 / total,
            "confusion": self._confusion.tolist(),  # true classes down, predicted across
        }


def _scores(build: Build, name: str | None) -> tuple[TensorSpec, int]:
    specs = {spec.name: spec for spec in build.outputs}
    if name is not None and name not in specs:
        raise DataError(unknown_name("output", name, specs))
    candidates = [specs[name]] if name else build.outputs
    for spec in candidates:
        classes = math.prod(spec.shape) // batch_size(build.inputs[0])
        if classes in spec.shape and 2 <= classes <= _MAX_CLASSES:
            return spec, classes
    raise DataError(
        f"The output '{candidates[0].name}' of shape {candidates[0].shape} is not a row of 2 to "
        f"{_MAX_CLASSES} class scores. Name one that is with the option output, or use the "
        "numerical evaluator."
    )


class TopKAccuracy(Evaluator):
    name = "topk"
    description = "Top-1 and top-5 accuracy, float and on target, with confusion matrices"
    Options = TopKOptions

    def evaluate(self, build: Build, data: Trial, options: TopKOptions) -> Evaluation:
        spec, classes = _scores(build, options.output)
        labels = data.dataset.labels
        if labels is None:
            raise DataError(
                "The topk evaluator needs labels: a 'labels' array in a .npz, a 'label' column "
                "in a table, or a folder for each class."
            )
        if labels.dtype.kind not in "fiub" or not np.isin(labels, range(classes)).all():
            raise DataError(
                f"Labels must be whole numbers in 0..{classes - 1}, one for each class."
            )
        if len(data.dataset.classes) not in (0, classes):
            raise DataError(
                f"There are {len(data.dataset.classes)} class folders, and the model scores "
                f"{classes} classes. Give a folder for each class, even an empty one."
            )
        baseline, target, agreed, total = _Tally(classes), _Tally(classes), 0, 0
        for seen in data:
            truth = np.asarray(seen.sample.labels, np.int64)
            guesses = baseline.add(seen.expected[spec.name], truth)
            agreed += int((guesses == target.add(seen.actual[spec.name], truth)).sum())
            total += len(truth)
        sides = {data.baseline: baseline.figures(), "target": target.figures()}
        top1, drop = sides["target"]["top1"], sides[data.baseline]["top1"] - sides["target"]["top1"]
        failures = []
        if options.min_top1 is not None and top1 < options.min_top1:
            failures.append(f"top-1 is {top1:.4f}, below min_top1={options.min_top1:g}")
        if options.max_drop is not None and round(drop, 12) > options.max_drop:
            failures.append(f"top-1 fell by {drop:.4f}, more than max_drop={options.max_drop:g}")
        summary = {k: f"top-1 {v['top1']:.1%}, top-5 {v['top5']:.1%}" for k, v in sides.items()}
        summary["same class"] = f"{agreed} of {total}"
        if data.baseline == "reference":
            summary["compared with"] = baseline_note(data.simulator)
        figures = {"samples": total, "agreement": agreed / total, "classes": data.dataset.classes}
        return Evaluation(self.name, figures | sides, summary, tuple(failures), data.simulator)
