"""Finds FFTs in a decomposed graph, and gives them the framing and window that lie before them."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from mcu_core.fx import sound_operators
from mcu_core.fx.builder import aten, name_of, shape_of
from mcu_core.fx.folding import along_axis
from mcu_core.fx.structure import is_fused_padding
from mcu_core.operators.sound.bases import FourierBasis, recognise
from mcu_core.operators.sound.editor import Editor
from mcu_core.operators.sound.tracing import as_gain, find_frames, same_values


def find_transforms(b: Editor, in_layers: bool = True) -> None:
    layers = defaultdict(list)
    for node in b.graph.nodes if in_layers else ():
        if name_of(node) in ("linear", "conv2d") and (geometry := _geometry(b, node)):
            layers[geometry].append(node)
    for alike in layers.values():
        while alike:
            # The real and the imaginary rows may be in two layers that read the same samples.
            samples = _samples(b, alike[0])[0]
            together = [x for x in alike if same_values(b, samples, _samples(b, x)[0])] or alike[:1]
            alike[:] = [x for x in alike if x not in together]
            if not _replace_layers(b, together) and len(together) > 1:
                for layer in together:
                    _replace_layers(b, [layer])
    for node in b.graph.find_nodes(op="call_function", target=sound_operators.stft):
        with b.building_for(node):
            _absorb_framing(b, node)
    b.remove_dead_code()


def _samples(b: Editor, layer: Node) -> tuple[Any, list[int]]:
    """A layer's input, and the zeros that it adds: left, right, top and bottom."""
    x, _, _, *geometry = b.arguments(layer)
    if is_fused_padding(x):
        source, edges = b.arguments(x)[:2]
        return source, list(edges)
    top, left = geometry[1] if geometry else (0, 0)
    return x, [left, left, top, top]


def _geometry(b: Editor, layer: Node) -> tuple[Any, ...] | None:
    """What layers must share to be parts of one transform. None if this cannot be one."""
    x, weight, bias, *geometry = b.arguments(layer)
    if not isinstance(x, Node) or bias.any():
        return None
    if name_of(layer) == "linear":
        return shape_of(x)
    stride, _, dilation, groups = geometry
    is_one_row = weight[0].numel() == max(weight.shape[2:]) and groups == max(dilation) == 1
    return (*weight.shape[1:], *stride, *_samples(b, layer)[1]) if is_one_row else None


def _replace_layers(b: Editor, layers: list[Node]) -> bool:
    weights = [b.arguments(layer)[1].detach().flatten(1).numpy() for layer in layers]
    basis = recognise(weights[0] if len(weights) == 1 else np.concatenate(weights))
    if basis is None:
        return False
    with b.building_for(layers[0]):
        spectra = _spectra(b, layers[0], basis)
    start = 0
    for layer, rows in zip(layers, weights, strict=True):
        chosen = slice(start, start := start + len(rows))
        with b.building_for(layer):
            result = _columns(b, spectra, torch.from_numpy(basis.columns[chosen]))
            if (basis.signs[chosen] < 0).any():
                result = b.mul(result, torch.from_numpy(basis.signs[chosen]).float())
            if name_of(layer) == "conv2d":
                result = b.permute(result, (0, 3, 2, 1) if _is_vertical(b, layer) else (0, 3, 1, 2))
            b.substitute(layer, b.reshape(result, shape_of(layer)))
    return True


def _is_vertical(b: Editor, layer: Node) -> bool:
    return bool(b.arguments(layer)[1].shape[2] > 1)


def _spectra(b: Editor, layer: Node, basis: FourierBasis) -> Any:
    """[..., frames, bins, 2]. For a convolution the first two axes are the batch and the rows."""
    x, edges = _samples(b, layer)
    hop = len(basis.window)
    if name_of(layer) == "conv2d":
        step, hop = b.arguments(layer)[3]
        if _is_vertical(b, layer):
            x, edges, step, hop = b.transpose(x, 2, 3), edges[2:] + edges[:2], hop, step
        x = b.reshape(x, (shape_of(x)[0], *shape_of(x)[2:]))
        x = b.slice(b.call(aten.constant_pad_nd.default, x, edges, 0), 1, 0, None, step)
    window = functional.pad(torch.from_numpy(basis.window).float(), (basis.offset, 0))
    x = b.call(aten.constant_pad_nd.default, x, [basis.offset, 0], 0)
    return b.keep(sound_operators.stft, x, window, basis.size, hop)


def _columns(b: Editor, spectra: Node, columns: Tensor) -> Any:
    """Chosen columns of [..., bins, 2]. Most layers have all real parts first."""
    *rows, bins, _ = shape_of(spectra)
    if not (columns.diff() == 1).all():
        spectra, columns = b.transpose(spectra, -1, -2), columns % 2 * bins + columns // 2
    return b.take(b.reshape(spectra, (*rows, 2 * bins)), -1, columns)


def _absorb_framing(b: Editor, node: Node) -> None:
    """Takes over the padding, the window and the `unfold` before the transform of whole rows."""
    x, window, size, hop = b.arguments(node)
    while isinstance(x, Node) and shape_of(x)[-1] == len(window):
        if name_of(x) == "constant_pad_nd":
            source, (before, after, *others), value = b.arguments(x)
            if before or any(others) or value:
                break
            x, window = source, window[: len(window) - after]
        elif name_of(x) == "reshape" and shape_of(b.arguments(x)[0])[-1:] == (len(window),):
            x = b.arguments(x)[0]
        elif (scaled := as_gain(b, x)) and (
            gains := along_axis(scaled[1], shape_of(x), -1)
        ) is not None:
            x, window = scaled[0], window * gains.float()
        else:
            x, hop = find_frames(b, x) or (x, hop)
            break
    # One gain for all samples, as from 16-bit integers to -1..1, needs no whole rows.
    while isinstance(x, Node) and (scaled := as_gain(b, x)) and scaled[1].numel() == 1:
        x, window = scaled[0], window * float(scaled[1])
    if x is not b.arguments(node)[0]:
        spectra = b.keep(sound_operators.stft, x, window, size, hop)
        b.substitute(node, b.reshape(spectra, shape_of(node)))
