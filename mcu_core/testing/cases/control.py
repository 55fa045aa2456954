"""Counters, caches, detectors and branches: what applications do around a network."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mcu_core.frontend.detection import nms
from mcu_core.testing.cases.base import CHAIN, Group, Input, Net, function

case = Group("control")


def whole(low: int, high: int, *shape: int) -> Input:
    return Input(shape, low, high, dtype="int64")


def count_and_wrap(m: Any, step: Tensor) -> tuple[Tensor, Tensor]:
    m.total.add_(step * 1001)
    m.phase.copy_((m.phase + 1) % 3)
    return m.total // 7, m.phase.clone()


case.feature = "Integer arithmetic, counters"
case(
    "integer_arithmetic",
    function(lambda a, b: ((a * b - 5) % 1000, a // b, (a >> 2) ^ b, torch.where(a > b, a, -b))),
    whole(-9000, 9000, 3, 7),
    whole(1, 900, 1, 7),
)
case(
    "counter",
    lambda: Net(count_and_wrap, total=torch.tensor([0]), phase=torch.tensor([0])),
    whole(1, 500, 1),
)
case(
    "mask_from_position",
    function(lambda x, last: x.masked_fill(torch.arange(9) > last, -math.inf).softmax(-1)),
    (3, 9),
    whole(1, 9, 1),
    tolerance=CHAIN,
)


def ring_buffer(m: Any, x: Tensor) -> Tensor:
    m.history[:, m.position] = x
    m.position.add_(1).remainder_(5)
    return m.history.sum(1)  # type: ignore[no-any-return]


def attend_to_cache(m: Any, x: Tensor, position: Tensor) -> Tensor:
    m.keys.index_copy_(1, position, x)
    m.values[:, position] = -x
    scores = (x @ m.keys.transpose(1, 2)).masked_fill(torch.arange(6) > position, -math.inf)
    return scores.softmax(-1) @ m.values  # type: ignore[no-any-return]


case.feature = "Writing at computed indices, caches"
case(
    "ring_buffer",
    lambda: Net(ring_buffer, history=torch.zeros(3, 5, 4), position=torch.tensor(0)),
    (3, 4),
    tolerance=CHAIN,
)
case(
    "attention_cache",
    lambda: Net(attend_to_cache, keys=torch.zeros(2, 6, 4), values=torch.zeros(2, 6, 4)),
    (2, 1, 4),
    whole(0, 6, 1),
    tolerance=CHAIN,
)
case("scatter", function(lambda x, i, y: x.scatter(1, i, y)), (4, 7), whole(0, 7, 4, 1), (4, 1))

case.feature = "Reading at computed indices"
case("gather", function(lambda x, i: x.gather(1, i)), (3, 9, 2), whole(0, 9, 3, 4, 2))
case("negative_indices", function(lambda x, i: x[:, i]), (3, 9), whole(-9, 9, 5))
case("index_two_axes", function(lambda x, i, j: x[i, :, j]), (4, 3, 5), *[whole(-4, 4, 6)] * 2)


def peaks(x: Tensor) -> Tensor:
    """Whole numbers are stored exactly, so that quantization adds no ties."""
    heat = x.float()
    return heat * (F.max_pool2d(heat, 3, 1, 1) == heat)


case.feature = "Top-k, sort, peaks"
case("topk", function(lambda x: tuple(x.topk(3))), (4, 11))
case("topk_smallest", function(lambda x: x.topk(2, 0, largest=False).values), (9, 5))
case(
    "sort_with_ties",
    function(lambda x: tuple(x.sort(dim=1, descending=True, stable=True))),
    whole(0, 4, 3, 17),
)
case("argsort", function(lambda x: x.argsort(-1)), (6, 5))
case("max_pool_equality", function(peaks), Input((1, 2, 7, 9), 0, 100, dtype="uint8"))


def detect(m: Any, scores: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
    """Three clusters of four boxes. Scores are whole numbers, so that ties are real ones."""
    found = nms(m.anchors + shift, scores.float(), 5, 0.4, score_threshold=20)
    return found.boxes, found.scores, found.indices * 3 + found.classes


def _anchors() -> Tensor:
    corners = torch.tensor([0.0, 20, 40]).repeat_interleave(4)[:, None] + torch.rand(12, 2)
    return torch.cat([corners, corners + 12], 1)


case.feature = "Non-maximum suppression"
for _name, _shape in (("nms", (12,)), ("nms_by_class", (12, 3))):
    case(
        _name,
        lambda: Net(detect, anchors=_anchors()),
        Input(_shape, 0, 60, dtype="uint8"),
        (12, 4),
    )


def triggered(m: Any, x: Tensor, switch: Tensor) -> Any:
    return torch.cond(switch > 0, lambda v: m.loud(v.relu()), m.quiet, (m.front(x),))


def nested(m: Any, x: Tensor, way: Tensor) -> Any:
    def inner(v: Tensor, way: Tensor) -> Any:
        return torch.cond(way > 1, lambda u: u * m.table[way - 2], torch.neg, (v,))

    return torch.cond(way > 0, inner, lambda v, _: v.tanh(), (x, way))


case.feature = "Branches"
case(
    "cond",
    lambda: Net(triggered, front=nn.Linear(9, 8), loud=nn.Linear(8, 5), quiet=nn.Linear(8, 5)),
    (2, 9),
    whole(0, 3, 1),
    tolerance=CHAIN,
)
case("cond_nested", lambda: Net(nested, table=torch.rand(3, 7)), (2, 7), whole(0, 5, 1))


class CappedLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        self.weight.data = self.weight.data.renorm(2, 0, 0.3)
        return super().forward(x)


class Smoother(nn.Module):
    """Its state is a parameter, and it holds a Python module."""

    def __init__(self) -> None:
        super().__init__()
        self.functions = F
        self.level = nn.Parameter(torch.zeros(3, 5), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        self.level.data = 0.5 * self.level + self.functions.relu(x)
        return self.level - x


def two_copies(m: Any, x: Tensor) -> Tensor:
    y: Tensor = x + m.first - 2 * m.second
    m.first.copy_(x)
    m.second[:] = x
    return y


case.feature = "Fold"
case("fold", lambda: nn.Fold((6, 7), 3, padding=1, stride=2), (1, 18, 12), tolerance=CHAIN)
case("fold_dilated", lambda: nn.Fold((7, 8), (2, 3), (3, 2), stride=(1, 3)), (2, 6, 8))

case.feature = "Buffers and parameters that forward writes"
case("renormalised_weights", lambda: CappedLinear(9, 5), (2, 9))
case("state_in_parameter", Smoother, (3, 5), tolerance=CHAIN)
case(
    "one_value_in_two_buffers",
    lambda: Net(two_copies, first=torch.zeros(3, 5), second=torch.ones(3, 5)),
    (3, 5),
    tolerance=CHAIN,
)
