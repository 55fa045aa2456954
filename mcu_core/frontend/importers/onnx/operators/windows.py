"""The geometry of a sliding window along one axis, for convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mcu_core.frontend.importers.onnx.call import Call, require_small


@dataclass(frozen=True)
class Window:
    """`length` is the input's. `before` and `after` are its padding."""

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil_mode: bool = False

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """The length of the result."""
        room = self.length + self.before + self.after - self.extent
        if not self.ceil_mode:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        starts_in_padding = (count - 1) * self.stride >= self.length + self.before
        return count - starts_in_padding

    def places(self) -> Tensor:
        """[count, size]: where each window reads. Padding is outside 0 to `length`."""
        require_small([self.count, self.size])
        starts = torch.arange(self.count)[:, None] * self.stride - self.before
        return starts + torch.arange(self.size) * self.dilation


def split_padding(total: int, mode: str) -> tuple[int, int]:
    """An odd one goes after the data for "SAME_UPPER", and else before it."""
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return before, total - before


def declared_windows(call: Call, lengths: Sequence[int], sizes: Sequence[int]) -> list[Window]:
    """The windows as the attributes give them, without `auto_pad`."""
    rank = len(lengths)
    strides, dilations = (call[name] or [1] * rank for name in ("strides", "dilations"))
    pads = call["pads"] or [0] * 2 * rank
    if min(*sizes, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("its window has a size, stride, dilation or padding that is too small")
    if call.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""):
        raise ValueError(f"auto_pad is {call['auto_pad']!r}")
    if call["auto_pad"] == "VALID":
        pads = [0] * 2 * rank
    columns = zip(lengths, sizes, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [replace(Window(*column), ceil_mode=bool(call["ceil_mode"])) for column in columns]


def sliding_windows(call: Call, shape: Sequence[int], sizes: Sequence[int]) -> list[Window]:
    """One for each axis of `shape` after the batch and the channels."""
    windows = declared_windows(call, shape[2:], sizes)
    if call.get("auto_pad", "").startswith("SAME"):
        for index, w in enumerate(windows):
            total = max((-(-w.length // w.stride) - 1) * w.stride + w.extent - w.length, 0)
            before, after = split_padding(total, call["auto_pad"])
            windows[index] = replace(w, before=before, after=after, ceil_mode=False)
    require_small([*shape[:2], *(w.length + w.before + w.after for w in windows)])
    if any(w.count < 1 for w in windows):
        raise ValueError("its window is larger than its input")
    return windows
