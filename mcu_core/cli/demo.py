"""`mcu demo`: from training to the emulated core, with nothing to download."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mcu_core.base.upstream_logs import upstream_logs_hidden
from mcu_core.cli import arguments as args
from mcu_core.cli import output
from mcu_core.cli.compiling import build_with_progress
from mcu_core.cli.running import show_costs

if TYPE_CHECKING:
    from torch import Tensor, nn

_EPOCHS, _BATCH, _TRAINING_SAMPLES = 12, 32, 1400
_LARGEST_DROP = 0.01


def demo(
    target: Annotated[str, typer.Option(help="See `mcu list`.")] = "cortex-m55",
    out: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="DIR", help="Keep the build here.")
    ] = None,
    as_json: args.Json = False,
    verbose: args.Verbose = False,
) -> None:
    """Train a digit classifier, compile it, and run its test set on an emulated core."""
    from mcu_core import McuError, Pipeline, evaluate
    from mcu_core.compiler.configuration import configure

    configure(target, None, "model", None)
    with upstream_logs_hidden():
        images, labels = _digits()
        split = _TRAINING_SAMPLES
        model = _train(images[:split], labels[:split])
    build = build_with_progress(Pipeline(model, (images[:1],), target, images[:256].split(1)))
    if out:
        build.save(out)
    with output.progress("Running the test set", len(images) - split) as advance:
        test_set = {"x": images[split:], "labels": labels[split:]}
        options = {"max_drop": _LARGEST_DROP}
        (accuracy,) = evaluate(build, test_set, "topk", options=options, on_sample=advance)
    profile = build.profile()
    top1 = {side: accuracy.figures[side]["top1"] for side in ("float", "target")}
    if as_json:
        output.print_json({"target": target, "top1": top1, "profile": profile})
    else:
        count = accuracy.figures["samples"]
        output.say(
            f"A digit classifier for {target}: {count} test images on {profile.simulator}", "bold"
        )
        output.facts((f"{side} accuracy", f"{share:.1%}") for side, share in top1.items())
        show_costs(profile)
        output.verdict(accuracy.passed, "; ".join(accuracy.failures) or "within 1 point of float")
    try:
        build.choose_simulator(build.simulators[0])
    except McuError as error:
        output.tell("warning", str(error))
    raise typer.Exit(int(not accuracy.passed))


def _digits() -> tuple[Tensor, Tensor]:
    """The UCI optical digits by E. Alpaydin and C. Kaynak, as scikit-learn bundles them."""
    import torch
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    return images[order], torch.tensor(digits.target)[order]


def _train(images: Tensor, labels: Tensor) -> nn.Module:
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(),
        nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10),
    )  # fmt: skip
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    with output.progress("Training", _EPOCHS) as advance:
        for _ in range(_EPOCHS):
            for batch in torch.randperm(len(images)).split(_BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
                optimizer.step()
            advance()
    return model.eval()
