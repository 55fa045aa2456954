"""Calibration samples as batches, and the few of them on which choices are tried."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import DataError
from mcu_core.fx.builder import shape_of
from mcu_core.fx.structure import Structure, fraction_bits
from mcu_core.quantizer.batching import Run
from mcu_core.quantizer.number_types import TRANSFORMS
from mcu_core.stages.programs import TorchProgram

# The most stored values in one batch, which bounds the memory of a pass with gradients.
BATCH_VALUES = 1 << 22
_LARGEST_BATCH = 256
# A model with state is tried on stretches of this many calls, each from the float model's state.
STRETCH = 8
_QUIETER = 0.1


def values_per_call(structure: Structure) -> int:
    return max(sum(math.prod(shape_of(x)) for x in structure.stored if x.op != "get_attr"), 1)


def sound_inputs(structure: Structure, state_count: int) -> list[int]:
    """The positions of the float inputs that lead to a Fourier transform."""
    leading = {node for node in structure.stored if structure.kind(node) in TRANSFORMS}
    for node in reversed(structure.stored):
        leading.update(structure.sources(node) if node in leading else ())
    inputs = structure.graph.find_nodes(op="placeholder")
    return [at for at, node in enumerate(inputs[: len(inputs) - state_count]) if node in leading]


def calls_of(program: TorchProgram, calibration: Calibration) -> Iterator[list[Tensor]]:
    """The graph's arguments for each sample: its inputs, and the state that it meets."""
    states = [torch.tensor(state.initial) for state in program.states]
    inputs = program.module.graph.find_nodes(op="placeholder")
    may_index = any(fraction_bits(node) is not None for node in inputs)
    for index, sample in enumerate(calibration):
        arguments = [*map(torch.tensor, sample), *states]
        # Running alone also shows which sample has a bad index.
        if states or may_index or not all(x.is_floating_point() for x in arguments):
            try:
                states = list(program.module(*arguments)[len(program.signature.outputs) :])
            except (IndexError, RuntimeError) as error:
                if "out of" not in str(error):
                    raise
                raise DataError(
                    f"Calibration sample {index} holds an index that is out of range for the model."
                ) from error
        yield arguments


def batch_size(structure: Structure) -> int:
    return min(max(BATCH_VALUES // values_per_call(structure), 1), _LARGEST_BATCH)


def stacked(calls: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.stack(column) for column in zip(*calls, strict=True)]


@dataclass(frozen=True)
class Stretches:
    """Runs of consecutive calls. Each argument is [stretches, calls, ...]; states come last."""

    arguments: list[Tensor]
    state_count: int

    @classmethod
    def of(cls, runs: Sequence[Sequence[Sequence[Tensor]]], state_count: int) -> "Stretches":
        return cls(stacked([stacked(calls) for calls in runs]), state_count)

    def __len__(self) -> int:
        return len(self.arguments[0])

    @property
    def length(self) -> int:
        return self.arguments[0].shape[1]

    def split(self, calls: int) -> list["Stretches"]:
        """Parts with about this many calls."""
        parts = zip(*(x.split(max(calls // self.length, 1)) for x in self.arguments), strict=True)
        return [Stretches(list(part), self.state_count) for part in parts]

    def joined(self, other: "Stretches") -> "Stretches":
        pairs = zip(self.arguments, other.arguments, strict=True)
        return Stretches([torch.cat(pair) for pair in pairs], self.state_count)

    def as_one_batch(self) -> list[Tensor]:
        """Every call on its own, with the float model's state."""
        return [x.flatten(0, 1) for x in self.arguments]

    def partly_quieter(self, inputs: Collection[int]) -> "Stretches":
        """In every other stretch, the inputs at these positions are 20 dB quieter."""
        arguments = list(self.arguments)
        for position in inputs:
            arguments[position] = arguments[position].clone()
            arguments[position][1::2] *= _QUIETER
        return Stretches(arguments, self.state_count)

    def play(self, run: Run, wanted: Sequence[Node] = ()) -> list[Tensor]:
        """Outputs, and then `wanted` values, as [stretches, calls, ...]. State carries over."""
        inputs = len(self.arguments) - self.state_count
        outputs = len(run.graph.results) - self.state_count
        states, steps = [x[:, 0] for x in self.arguments[inputs:]], []
        for call in range(self.length):
            results = run([*(x[:, call] for x in self.arguments[:inputs]), *states], wanted)
            states = results[outputs : outputs + self.state_count]
            steps.append(results[:outputs] + results[outputs + self.state_count :])
        return [torch.stack(column, 1) for column in zip(*steps, strict=True)]


class Picker:
    """Keeps two sets of `calls` calls from across the data: one to fit on, and one to judge on."""

    def __init__(self, total: int, calls: int, state_count: int) -> None:
        self._state_count = state_count
        self._length = min(STRETCH, max(total // 2, 1)) if state_count else 1
        available = total // self._length
        count = min(available, 2 * max(calls // self._length, 1))
        chosen = np.linspace(0, available - 1, count).round().astype(int).tolist()
        self._kept: dict[int, list[Sequence[Tensor]]] = {index: [] for index in chosen}

    def offer(self, index: int, arguments: Sequence[Tensor]) -> None:
        if index // self._length in self._kept:
            self._kept[index // self._length].append(arguments)

    def sets(self) -> tuple[Stretches, Stretches]:
        """The sets are dealt at random, since data that cycles through classes would split them."""
        runs = list(self._kept.values())
        order = np.random.default_rng(0).permutation(len(runs)).tolist()
        fitting, judging = order[: len(runs) // 2] or order, order[len(runs) // 2 :]
        first, second = (
            Stretches.of([runs[index] for index in sorted(part)], self._state_count)
            for part in (fitting, judging)
        )
        return first, second
