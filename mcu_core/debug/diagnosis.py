"""Reads the layer report: which layer is first at fault, why, and what to try."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mcu_core.debug.rows import Cause, LayerRow

# Rounding alone puts an integer operator a step or two from its float model.
_ROUNDING_STEPS = 2
_ROUNDING_DISTANCE = 0.02
_MAIN_CAUSE = 0.2


@dataclass(frozen=True)
class Finding:
    cause: Literal["quantization", "lowering", "kernel"]
    layer: str
    modules: tuple[str, ...]
    line: str
    evidence: str
    advice: str
    description: str = ""  # the layer's type and shape

    def __str__(self) -> str:
        kind = "loss" if self.cause == "quantization" else "error"
        modules = f"modules {', '.join(self.modules)}" if self.modules else ""
        where = "; ".join(filter(None, (self.description, modules, self.line)))
        place = f"'{self.layer}' ({where})" if where else f"'{self.layer}'"
        return f"{self.cause.capitalize()} {kind} at {place}: {self.evidence}. {self.advice}"


def kernel_fault(rows: Sequence[LayerRow], simulator: str, oracle: str | None) -> Finding | None:
    row = next((row for row in rows if row.kernel_mismatches), None)
    if row is None:
        return None
    evidence = f"{row.kernel_mismatches:,} values on {simulator} differ from {oracle}'s"
    advice = (
        f"The fault is in the generated code, after the stage that {oracle} runs, and not in "
        "your model. Report it with the debug folder."
    )
    return Finding("kernel", row.name, row.modules, row.line, evidence, advice)


def lowering_fault(rows: Sequence[LayerRow]) -> Finding | None:
    for row in rows:
        if row.lowering_steps is None or row.lowering_distance is None:
            continue
        # Where a row spans many layers, their roundings add up as those of quantization do.
        allowed = max(_ROUNDING_DISTANCE, 2 * (row.quantized_distance or 0))
        if row.lowering_steps > _ROUNDING_STEPS and row.lowering_distance > allowed:
            evidence = (
                f"given the same input, it is up to {row.lowering_steps:g} steps from the "
                f"quantized graph, a relative distance of {row.lowering_distance:.3g}"
            )
            advice = (
                "A pass of the backend changed the result, so calibration will not help. "
                "Report it with the debug folder, and meanwhile write that layer another way."
            )
            return Finding("lowering", row.name, row.modules, row.line, evidence, advice)
    return None


def quantization_loss(causes: Sequence[Cause]) -> Finding | None:
    if not causes:
        return None
    worst = causes[0]
    evidence = f"{worst.what} causes {worst.share:.0%} of the loss"
    if worst.share < _MAIN_CAUSE:
        evidence = f"the loss is spread over many layers, and this is the largest: {evidence}"
    return Finding("quantization", worst.layer, worst.modules, worst.line, evidence, worst.advice)


def own_losses(rows: Sequence[LayerRow]) -> list[Cause]:
    """Each layer's own error, for a backend whose quantized graph cannot be taken apart."""
    losses = [(row.isolated_distance, row) for row in rows if row.isolated_distance]
    total = sum(loss**2 for loss, _ in losses)
    what, advice = "rounding in this layer", "Check its range in the report's columns."
    return [
        Cause(row.name, row.modules, row.line, what, loss, loss**2 / total, advice)
        for loss, row in sorted(losses, key=lambda pair: -pair[0])
    ]
