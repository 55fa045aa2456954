"""Common spellings that `torch.export` cannot follow, rewritten while it traces."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mcu_core.base.errors import ModelError
from mcu_core.frontend.blame import at_current_line, hand_over
from mcu_core.fx import upstream

# Functions that write to their first argument, and the position of what they write.
_SOURCES = {Tensor.copy_: 1, torch.ops.aten.copy_.default: 1, Tensor.__setitem__: 2}
_SIGNS = {Tensor.add: 1, Tensor.__add__: 1, Tensor.__radd__: 1, Tensor.sub: -1, Tensor.__sub__: -1}


@dataclass(frozen=True, eq=False)
class _Shifted:
    """`value` is `base + offset`, for as long as neither is written to."""

    value: Tensor
    base: Tensor
    offset: int


class Respelling(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._shifted: dict[int, tuple[_Shifted, int]] = {}
        # Slices at computed positions, which are copies here and views in the model.
        self._copies: list[tuple[Tensor, int, str]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # inside torch.cond
            return func(*args, **(kwargs or {}))
        kwargs = kwargs or {}
        if getattr(func, "__self__", None) is Tensor.data:  # many models update buffers through it
            if func.__name__ == "__get__":
                return args[0].detach()
            hand_over(args[0].copy_, args[1].clone())
            return None
        if 0 < (source := _SOURCES.get(func, 0)) < len(args) and isinstance(args[source], Tensor):
            # Export fails if two buffers end up as the same input, and loses a change of dtype.
            args = (*args[:source], args[source].to(args[0].dtype, copy=True), *args[source + 1 :])
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            return self._index(func, *args)
        if func in (Tensor.narrow, torch.narrow) and len(args) == 4 and _is_computed(args[2]):
            x, axis, start, length = args
            rows = torch.arange(length) + start
            return self._copy(x[(*[slice(None)] * (axis % x.dim()), rows)])
        if func is functional.embedding and kwargs.get("max_norm") is not None:
            # Torch shrinks each row when it is first used, which gives the same results.
            table = args[1].renorm(kwargs["norm_type"], 0, kwargs["max_norm"])
            args, kwargs = (args[0], table), kwargs | {"max_norm": None}
        result = hand_over(func, *args, **kwargs)
        if func in _SIGNS and not kwargs and _is_position(args[0]) and type(args[1]) is int:
            known = self._origin(args[0])
            shifted = _Shifted(result, known.base, known.offset + _SIGNS[func] * args[1])
            self._shifted[id(result)] = shifted, upstream.writes_to(result, known.base)
        return result

    def check_copies(self) -> None:
        for tensor, writes, where in self._copies:
            if upstream.writes_to(tensor) != writes:
                raise ModelError(
                    f"The model writes through a slice at a computed position{where}. Assign to "
                    "the slice instead, as in cache[position : position + 1] = x."
                )

    def _index(self, func: Any, x: Tensor, key: Any, *value: Any) -> Any:
        parts = list(key) if isinstance(key, tuple) else [key]
        if any(map(_is_one_place, parts)):
            x, parts = _selected(x, parts)
            key = (*parts,) or (...,)
        moving = [i for i, part in enumerate(parts) if self._length(part) is not None]
        if len(moving) != 1 or any(isinstance(part, Tensor | list) for part in parts):
            return hand_over(func, x, key, *value)
        window = parts[moving[0]]
        parts[moving[0]] = torch.arange(0, self._length(window), window.step or 1) + window.start
        result = hand_over(func, x, tuple(parts), *value)
        return None if value else self._copy(result)

    def _copy(self, taken: Tensor) -> Tensor:
        self._copies.append((taken, upstream.writes_to(taken), at_current_line()))
        return taken

    def _length(self, part: Any) -> Any:
        """Of a slice from a computed position to a fixed distance after it; otherwise None."""
        if not isinstance(part, slice) or not all(map(_is_computed, (part.start, part.stop))):
            return None
        if isinstance(part.start, Tensor) and isinstance(part.stop, Tensor):
            start, stop = self._origin(part.start), self._origin(part.stop)
            return stop.offset - start.offset if start.base is stop.base else None
        return upstream.known_integer(part.stop - part.start)

    def _origin(self, position: Tensor) -> _Shifted:
        known, writes = self._shifted.get(id(position), (None, 0))
        if known and upstream.writes_to(position, known.base) == writes:
            return known
        return _Shifted(position, position, 0)


def _selected(x: Tensor, parts: list[Any]) -> tuple[Tensor, list[Any]]:
    """The view at each computed place, as a Python number would give, and the rest of the key."""

    def axes_taken(part: Any) -> int:
        if isinstance(part, Tensor) and part.dtype == torch.bool:
            return part.dim()
        return int(part is not None and part is not ... and not isinstance(part, bool))

    skipped_by_ellipsis = x.dim() - sum(map(axes_taken, parts))
    axis, rest = 0, []
    for part in parts:
        if _is_one_place(part):
            x = hand_over(x.select, axis, part.item() if isinstance(part, Tensor) else part)
        else:
            axis += skipped_by_ellipsis if part is ... else axes_taken(part)
            rest.append(part)
    return x, rest


def _is_one_place(x: Any) -> bool:
    return isinstance(x, torch.SymInt) or (_is_position(x) and x.dim() == 0)


def _is_position(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64) and x.numel() == 1


def _is_computed(x: Any) -> bool:
    return _is_position(x) or isinstance(x, torch.SymInt)
