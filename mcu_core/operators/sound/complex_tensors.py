"""Rewrites a float graph without complex tensors, and with our own Fourier transforms."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from mcu_core.base.errors import ModelError
from mcu_core.base.origin import read_origin
from mcu_core.frontend.exporting import describe
from mcu_core.fx import upstream
from mcu_core.fx.builder import Builder, Operand, aten, example_of, name_of, set_source, shape_of
from mcu_core.fx.cleanup import Rules
from mcu_core.operators.sound import complex_arithmetic as arithmetic
from mcu_core.operators.sound import transforms
from mcu_core.operators.sound.complex_arithmetic import Complex, as_complex, conjugate, join, part
from mcu_core.stages.programs import FloatProgram

_rules = Rules(arithmetic.rules)

_PERMUTATIONS = {"permute", "transpose", "swapaxes", "swapdims", "movedim", "mT", "t", "numpy_T"}
# These act on the real and the imaginary part alike.
_ON_EACH_PART = {
    *("select", "narrow", "flip", "roll", "index", "index_select", "repeat", "tile", "unfold"),
    *("split", "split_with_sizes", "chunk", "unbind", "stack", "pad", "constant_pad_nd"),
    *("sum", "mean", "where", "masked_fill", "fft_fftshift", "fft_ifftshift"),
}


def without_complex_tensors(program: FloatProgram) -> FloatProgram:
    graph = program.module.graph
    if not any(map(_is_rewritten, graph.nodes)):
        return program
    b = Builder()
    inputs = []
    for placeholder in graph.find_nodes(op="placeholder"):
        inputs.append(b.input(placeholder.name, example_of(placeholder)))
        inputs[-1].meta.update(placeholder.meta)

    def emit(node: Node, args: Any, kwargs: Any) -> Any:
        origin = read_origin(node.meta)
        b.origin = replace(origin, node="")
        if node.target is operator.getitem:
            result = args[0][args[1]]
        elif _is_rewritten(node):
            result = _rewrite(b, node, *map_aggregate((args, kwargs), arithmetic.constant))
        else:
            result = b.call(node.target, *args, **kwargs)
        if isinstance(result, Node) and not read_origin(result.meta).node:
            set_source(result, origin.node)
        return result

    b.set_outputs(b.replay(graph, inputs, emit))
    return replace(program, module=b.finish())


def _is_rewritten(node: Node) -> bool:
    values = upstream.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    return name_of(node) == "stft" or any(isinstance(x, Tensor) and x.is_complex() for x in values)


def _rewrite(b: Builder, node: Node, args: Any, kwargs: Any) -> Any:
    name = name_of(node)
    if name in _PERMUTATIONS:
        # The operator's effect on axes of the sizes 2, 3, 4 and so on shows their new order.
        rank = len(args[0].shape)
        probe = torch.empty(tuple(range(2, rank + 2)), device="meta")
        moved = Builder().evaluate(node.target, (probe, *args[1:]), kwargs)
        return Complex(b.permute(args[0].pairs, [*(size - 2 for size in moved.shape), rank]))
    if name in _ON_EACH_PART:
        return _on_each_part(b, node.target, args, kwargs)
    result = _rules.apply(b, node.target, args, kwargs)
    if result is NotImplemented:
        where = describe(read_origin(node.meta))
        raise ModelError(
            "The model has unsupported operators, with no integer form:\n"
            f"  - {name} (on complex tensors){f' at {where}' if where else ''}\n"
            "Apply it to the real and imaginary parts, or move it out of the model."
        )
    return result


def _on_each_part(b: Builder, target: Any, args: Any, kwargs: Any) -> Any:
    def on_part(index: int) -> Any:
        def chosen(x: Any) -> Any:
            if isinstance(x, Complex):
                return part(b, x, index)
            # A real value that fills a complex tensor has the imaginary part zero.
            if index == 1 and isinstance(x, Node | Tensor) and example_of(x).is_floating_point():
                return torch.zeros(shape_of(x))
            return x

        given = list(map_aggregate(upstream.all_arguments(target, args, kwargs), chosen))
        name = upstream.operator_name(target)
        fills = {"pad": [3], "constant_pad_nd": [2], "masked_fill": [2], "where": [1, 2]}
        for place in fills.get(name, []) if index == 1 else []:
            given[place] = 0.0 if isinstance(given[place], int | float) else given[place]
        keywords = {key: map_aggregate(value, chosen) for key, value in kwargs.items()}
        positional = given[: len(args)]
        return b.call(target, *positional, **keywords)

    real, imaginary = on_part(0), on_part(1)
    if isinstance(real, list | tuple):
        return [join(b, *parts) for parts in zip(real, imaginary, strict=True)]
    return join(b, real, imaginary)


_rules["reshape"] = lambda b, z, shape: Complex(b.reshape(z.pairs, (*shape, 2)))
_rules["expand"] = lambda b, z, shape, _: Complex(b.expand(z.pairs, (*shape, 2)))
_rules["slice"] = lambda b, z, axis, *ends: Complex(b.slice(z.pairs, axis % len(z.shape), *ends))


@_rules.on("cat")
def _cat(b: Builder, parts: Sequence[Any], axis: int) -> Complex:
    joined = [as_complex(b, z) for z in parts]
    return Complex(b.cat([z.pairs for z in joined], axis % len(joined[0].shape)))


@_rules.on("linear")
def _linear(b: Builder, x: Any, weight: Any, bias: Any) -> Any:
    result = arithmetic.product(b, aten.linear.default, x, weight)
    return result if bias is None else _rules["add"](b, result, bias)


def _swap_frames_and_bins(b: Builder, spectra: Operand) -> Any:
    rank = len(shape_of(spectra))
    return b.permute(spectra, (*range(rank - 3), rank - 2, rank - 3, rank - 1))


def _full_window(window: Tensor | None, length: int | None, size: int) -> Tensor:
    """Torch centres a short window in its frame."""
    window = torch.ones(length or size) if window is None else window.float()
    before = (size - len(window)) // 2
    return torch.nn.functional.pad(window, (before, size - len(window) - before))


@_rules.on("stft")
def _stft(b: Builder, x: Any, size: int, hop: Any, length: Any, window: Any, *rest: Any) -> Any:
    if isinstance(x, Complex) or isinstance(window, Complex | Node) or rest[-1]:
        return NotImplemented
    if isinstance(rest[1], str):  # the overload that pads too
        centred, mode, *others = rest
        rest, rows = tuple(others), shape_of(x)[:-1]
        if centred:
            x = b.call(
                aten.pad.default, b.reshape(x, (1, -1, shape_of(x)[-1])), [size // 2] * 2, mode
            )
            x = b.reshape(x, (*rows, -1))
    normalized, one_sided, as_complex_tensor = rest[:3]
    window = _full_window(window, length, size) * (size**-0.5 if normalized else 1)
    spectra = transforms.forward(b, x, window, size, hop or size // 4)
    if one_sided is False:
        spectra = transforms.both_sides(b, spectra, size)
    spectra = _swap_frames_and_bins(b, spectra)
    return Complex(spectra) if as_complex_tensor else spectra


@_rules.on("istft")
def _istft(
    b: Builder, z: Complex, size: int, hop: Any, length: Any, window: Any, *rest: Any
) -> Any:
    centred, normalized, _, samples, as_complex_tensor = rest
    if isinstance(window, Complex | Node) or as_complex_tensor:
        return NotImplemented
    hop, start = hop or size // 4, size // 2 if centred else 0
    window = _full_window(window, length, size) * (size**-0.5 if normalized else 1)
    spectra = b.slice(_swap_frames_and_bins(b, z.pairs), -2, 0, size // 2 + 1)
    samples = samples or size + hop * (z.shape[-1] - 1) - 2 * start
    return transforms.inverse(b, spectra, window, hop, start, samples)


def _real_forward(b: Builder, x: Operand, size: int | None, norm: str | None) -> Complex:
    *rows, length = shape_of(x)
    size = size or length
    window = torch.full((min(size, length),), transforms.forward_gain(norm, size))
    frame = b.cast(b.slice(x, -1, 0, size), torch.float32)
    return Complex(b.reshape(transforms.forward(b, frame, window, size, size), (*rows, -1, 2)))


def _real_inverse(b: Builder, z: Any, size: int | None, norm: str | None) -> Any:
    *rows, bins = (z := as_complex(b, z)).shape
    size = size or 2 * (bins - 1)
    spectra = b.reshape(transforms.resized(b, z.pairs, -2, size // 2 + 1), (*rows, 1, -1, 2))
    window = torch.full((size,), transforms.forward_gain(norm, size))
    return transforms.inverse(b, spectra, window, size, 0, size)


def _forward(b: Builder, x: Any, size: int | None, norm: str | None) -> Any:
    if not isinstance(x, Complex):
        size = size or shape_of(x)[-1]
        return Complex(transforms.both_sides(b, _real_forward(b, x, size, norm).pairs, size))
    real, imaginary = (_forward(b, part(b, x, index), size, norm) for index in (0, 1))
    return _rules["add"](b, real, imaginary, 1j)


def _inverse(b: Builder, z: Any, size: int | None, norm: str | None) -> Any:
    opposite = {"forward": "backward", "ortho": "ortho"}.get(norm or "", "forward")
    given = conjugate(b, z) if isinstance(z, Complex) else z
    return conjugate(b, _forward(b, given, size, opposite))


def _swapped(b: Builder, x: Any, axis: int) -> Any:
    """With `axis` and the last axis exchanged."""
    order = list(range(len(x.shape if isinstance(x, Complex) else shape_of(x))))
    order[axis], order[-1] = order[-1], order[axis]
    if isinstance(x, Complex):
        return Complex(b.permute(x.pairs, [*order, len(order)]))
    return b.permute(x, order)


def _register_transforms(name: str, last: Callable[..., Any], others: Callable[..., Any]) -> None:
    """`last` transforms the last of the given axes, and `others` the rest."""

    def along_axes(b: Builder, x: Any, sizes: Any, axes: Any, norm: str | None) -> Any:
        rank = len(x.shape if isinstance(x, Complex) else shape_of(x))
        axes = axes or range(-len(sizes) if sizes else -rank, 0)
        sizes = [None if size == -1 else size for size in sizes or [-1] * len(axes)]
        steps = list(zip([others] * (len(axes) - 1) + [last], sizes, axes, strict=True))
        # A real transform has to meet the real values: first of all, or last for an inverse.
        for transform, size, axis in steps if last is _real_inverse else steps[::-1]:
            x = _swapped(b, transform(b, _swapped(b, x, axis), size, norm), axis)
        return x

    _rules[f"{name}2"] = _rules[f"{name}n"] = along_axes
    _rules[name] = lambda b, x, size, axis, norm: along_axes(b, x, [size or -1], [axis], norm)


_register_transforms("fft_rfft", _real_forward, _forward)
_register_transforms("fft_fft", _forward, _forward)
_register_transforms("fft_irfft", _real_inverse, _inverse)
_register_transforms("fft_ifft", _inverse, _inverse)
