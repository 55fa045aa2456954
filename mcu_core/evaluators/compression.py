"""How well the artifacts compress, as for an update over the air."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mcu_core.base.errors import McuError, unknown_name
from mcu_core.base.options import option
from mcu_core.codegen.bundle.packaging import LINK
from mcu_core.stages.evaluator import Evaluation, Evaluator

if TYPE_CHECKING:
    from mcu_core.evaluators.trial import Trial
    from mcu_core.runtime.build import Build


@dataclass(frozen=True)
class CompressionOptions:
    artifact: str | None = option(None, "one kind, such as tosa; by default all that ship")


def _sizes(raw: int, compressed: int) -> dict[str, Any]:
    return {"raw_bytes": raw, "compressed_bytes": compressed, "ratio": raw / max(compressed, 1)}


class Compression(Evaluator):
    name = "compression"
    description = "Raw and deflated size of the TOSA and of every other artifact"
    Options = CompressionOptions

    def evaluate(self, build: Build, data: Trial, options: CompressionOptions) -> Evaluation:
        known = {artifact.kind: artifact for artifact in build.artifacts}
        if options.artifact is not None and options.artifact not in known:
            raise McuError(unknown_name("artifact", options.artifact, known))
        shipped = [kind for kind in known if "-graph" not in kind and kind != LINK]
        kinds = [options.artifact] if options.artifact else shipped
        figures: dict[str, dict[str, Any]] = {}
        for kind in kinds:
            sizes = {p: (len(d), len(zlib.compress(d, 9))) for p, d in known[kind].files.items()}
            totals = (sum(pair[side] for pair in sizes.values()) for side in (0, 1))
            figures[kind] = _sizes(*totals) | {"files": {p: _sizes(*s) for p, s in sizes.items()}}
        summary = {
            kind: "{raw_bytes:,} bytes, {compressed_bytes:,} deflated ({ratio:.2f}x)".format(**size)
            for kind, size in figures.items()
        }
        return Evaluation(self.name, figures, summary)
