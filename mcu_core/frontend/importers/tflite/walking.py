"""Takes a file's operators in order, and has a `Target` build them.

Constants are worked out on the way, loops and branches on constants are written out, and
variables become state.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from mcu_core.base import limits
from mcu_core.base.arrays import Array, Shape
from mcu_core.base.errors import ModelError
from mcu_core.frontend.importers.tflite import constants, movement
from mcu_core.frontend.importers.tflite.call import (
    Call,
    FloatOperatorError,
    Rule,
    Target,
    UnsupportedError,
    V,
    checked_shape,
    require,
)
from mcu_core.frontend.importers.tflite.model import FileModel, FileTensor, Node, Subgraph
from mcu_core.frontend.importers.tflite.movement.arrays import Constants

_CONTROL = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE", "IF", "WHILE")
_MAX_NESTING = 16
_NAMES_SHOWN = 50
# The result of an operator that could not be built.
_UNKNOWN: Any = object()
# What NumPy, torch and the graph's checks raise for tensors and options that do not fit.
_MISFITS = (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError, AttributeError)


class NeedsFloatError(ModelError):
    """All that keeps the file from the integer graph is its float `operators`."""

    def __init__(self, message: str, operators: str = "") -> None:
        super().__init__(message)
        self.operators = operators


@dataclass(frozen=True)
class _Handle:
    """The name of a resource variable."""

    name: Hashable


class Walker(Generic[V]):
    """`resized` says that an example gave the inputs other sizes than the file's defaults."""

    def __init__(self, model: FileModel, target: Target[V], resized: bool) -> None:
        self._model, self._target, self._resized = model, target, resized
        self._problems: dict[Node, Exception] = {}
        self._initial: dict[Hashable, Array] = {}
        self._reads: dict[Hashable, V] = {}
        self._variables: dict[Hashable, Any] = {}
        self._steps = self._constant_bytes = self._depth = 0

    def run(self, inputs: Sequence[V | Array]) -> list[V | Array]:
        """The outputs. Raises one ModelError for all operators that cannot be built."""
        with np.errstate(all="ignore"):
            outputs = self._walk(self._model.subgraphs[0], inputs)
        if self._problems:
            raise self._error()
        for tensor, value in zip(self._model.subgraphs[0].outputs, outputs, strict=True):
            if isinstance(value, _Handle) or 0 in self._shape(value):
                raise self._damaged(f"its output '{tensor.name}' holds no values")
        return outputs

    @property
    def states(self) -> list[tuple[V, V | Array]]:
        """Each state, and what it holds at the end of a call."""
        return [(read, self._variables[key]) for key, read in self._reads.items()]

    def _damaged(self, fault: str) -> ModelError:
        return ModelError(f"{self._model.name} is damaged: {fault}. Convert the model again.")

    def _error(self) -> ModelError:
        groups: dict[tuple[str, str], list[str]] = {}
        for node, error in self._problems.items():
            reason = str(error).partition("\n")[0].rpartition("is ill-formed: ")[2].rstrip(".")
            if not isinstance(error, UnsupportedError):
                reason = f"its tensors and options do not fit, so the file may be damaged: {reason}"
            groups.setdefault((node.kind, reason), []).append(f"'{node.name}'")
        lines = [f"{self._model.name} has operators that cannot be compiled:"]
        for (kind, reason), names in groups.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            where = ", ".join(names[:_NAMES_SHOWN]) + more
            lines.append(f"  {kind} at {where}{f' ({reason})' if reason else ''}")
        lines.append("Convert the model without them. docs/tflite.md lists what is supported.")
        if all(isinstance(error, FloatOperatorError) for error in self._problems.values()):
            return NeedsFloatError("\n".join(lines), ", ".join({kind: 0 for kind, _ in groups}))
        return ModelError("\n".join(lines))

    def _shape(self, value: Any) -> Shape:
        return value.shape if isinstance(value, np.ndarray) else self._target.shape(value)

    def _walk(self, subgraph: Subgraph, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(subgraph.inputs, inputs, strict=True))

        def value_of(tensor: FileTensor | None) -> Any:
            if tensor is None or tensor in values:
                return tensor and values[tensor]
            if tensor.is_variable:
                return self._read(tensor, tensor)
            if tensor.data is None and tensor.dtype not in ("string", "variant"):
                raise self._damaged(f"'{tensor.name}' is read before it is computed")
            return _UNKNOWN if tensor.data is None else tensor.data

        for node in subgraph.nodes:
            self._step()
            results = [_UNKNOWN] * len(node.outputs)
            try:
                self._target.begin(node)
                results = self._apply(node, list(map(value_of, node.inputs))) or results
            except (UnsupportedError, *_MISFITS) as error:
                self._problems.setdefault(node, error)
            values.update(zip(node.outputs, results, strict=True))
        outputs = [values.get(tensor, tensor.data) for tensor in subgraph.outputs]
        if not self._problems and any(value is None or value is _UNKNOWN for value in outputs):
            raise self._damaged("an output is never computed")
        return outputs

    def _step(self) -> None:
        self._steps += 1
        if self._steps > limits.MAX_GRAPH_NODES:
            raise ModelError(
                f"{self._model.name} runs more than {limits.MAX_GRAPH_NODES:,} operators, with its "
                "loops written out. Convert one step of the model, with its state as an input."
            )

    def _apply(self, node: Node, values: list[Any]) -> list[Any] | None:
        def assign(index: int, value: Any) -> None:
            if call.tensor(index).is_variable:
                self._variables[call.tensor(index)] = value

        call = Call(node, values, assign)
        if node.kind in _CONTROL:
            results = self._control(call)
            require(results is None or len(results) == len(node.outputs), "its outputs do not fit")
            return results
        if any(value is _UNKNOWN for value in values):
            # It is listed too, if its kind alone rules it out.
            plain = node.kind in constants.rules and not any(x.is_quantized for x in node.outputs)
            if not plain and node.kind not in (*movement.rules, *constants.SHAPE_RULES):
                self._target.check_kind(node)
            require(self._problems, "it reads a tensor that holds no numbers")
            return None
        if node.kind in constants.SHAPE_RULES:
            return self._declare(node, [constants.SHAPE_RULES[node.kind](self._shape(values[0]))])
        if folding := self._folding(call):
            result = folding(Constants(), call)
        elif node.kind in movement.rules:
            result = movement.rules[node.kind](self._target, call)
        else:
            self._target.check_kind(node)
            result = self._target.rules[node.kind](self._target, call)
        results = result if isinstance(result, list) else [result]
        return self._declare(
            node, [np.asarray(x) if isinstance(x, np.generic) else x for x in results]
        )

    def _folding(self, call: Call) -> Rule | None:
        if not all(value is None or isinstance(value, np.ndarray) for value in call.values):
            return None
        # A lookup may dequantize, and so give another type than its table's.
        if call.kind in movement.rules and call.kind != "EMBEDDING_LOOKUP":
            return movement.rules[call.kind]
        quantized = any(tensor and tensor.is_quantized for tensor in call.node.inputs)
        return (
            constants.rules.get(call.kind) if not quantized or call.kind == "DEQUANTIZE" else None
        )

    def _declare(self, node: Node, results: Sequence[Any]) -> list[Any]:
        """Holds the results to the shapes and types that the file declares."""
        declared: dict[FileTensor, Any] = {}
        for tensor, value in zip(node.outputs, results, strict=True):
            shape = self._settled_shape(tensor, self._shape(value))
            if isinstance(value, np.ndarray):
                declared[tensor] = value.astype(tensor.dtype).reshape(shape)
                self._constant_bytes += declared[tensor].nbytes
            else:
                declared[tensor] = self._target.reshape(value, shape)
        what, fix = f"What {self._model.name} computes from constants", "Use a smaller model."
        limits.check_size(what, self._constant_bytes, limits.MAX_WEIGHT_BYTES, ModelError, fix)
        computed = {key: x for key, x in declared.items() if not isinstance(x, np.ndarray)}
        declared |= self._target.end(computed)
        return [declared[tensor] for tensor in node.outputs]

    def _settled_shape(self, tensor: FileTensor, shape: Shape) -> Shape:
        """Old files differ from the computed shape in axes of size 1."""
        if tensor.free_axes or (not tensor.shape and math.prod(shape) != 1):
            return shape
        if [size for size in shape if size != 1] == [size for size in tensor.shape if size != 1]:
            return tensor.shape
        if self._resized:
            return shape
        raise ValueError(f"it gives {list(shape)}, and the file declares {list(tensor.shape)}")

    def _read(self, key: Hashable, tensor: FileTensor) -> Any:
        if key not in self._variables:
            checked_shape(tensor.shape)
            state = self._target.state(tensor, self._initial.get(key))
            self._reads[key] = self._variables[key] = state
        return self._variables[key]

    def _control(self, call: Call) -> list[Any] | None:
        if call.kind == "VAR_HANDLE":
            return [_Handle((call["container"] or b"", call["shared_name"]))]
        if call.kind == "CALL_ONCE":
            running, self._variables = self._variables, {}
            self._nested(call["init_subgraph_index"], [])
            assigned, self._variables = self._variables, running
            constant = all(isinstance(value, np.ndarray) for value in assigned.values())
            require(constant and not running, "it must come first, and assign only constants")
            self._initial |= assigned
            return []
        if call.kind in ("IF", "WHILE"):
            return self._branch(call) if call.kind == "IF" else self._loop(call)
        handle = call.values[0]
        require(isinstance(handle, _Handle), "its first input is no variable")
        if call.kind == "READ_VARIABLE":
            value = self._read(handle, call.output)
            return None if value is _UNKNOWN else self._declare(call.node, [value])
        self._variables[handle] = call.values[1]
        return []

    def _nested(self, index: int, inputs: Sequence[Any]) -> list[Any]:
        if index < 1 or self._depth >= _MAX_NESTING:
            raise self._damaged("a subgraph calls itself")
        self._depth += 1
        try:
            return self._walk(self._model.subgraphs[index], inputs)
        finally:
            self._depth -= 1

    def _decide(self, condition: Any) -> bool:
        require(isinstance(condition, np.ndarray), "its condition depends on the model's inputs")
        return bool(condition.item())

    def _branch(self, call: Call) -> list[Any] | None:
        if call.values[0] is _UNKNOWN:
            return None
        side = "then" if self._decide(call.values[0]) else "else"
        return self._nested(call[f"{side}_subgraph_index"], call.values[1:])

    def _loop(self, call: Call) -> list[Any] | None:
        values = list(call.values)
        while (condition := self._nested(call["cond_subgraph_index"], values)[0]) is not _UNKNOWN:
            if not self._decide(condition):
                return values
            self._step()
            values = self._nested(call["body_subgraph_index"], values)
        return None
