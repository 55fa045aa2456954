"""Reads the flatbuffer. This is the only module that knows the `tflite` package's accessors."""

import inspect
import math
import re
import struct
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tflite
from flatbuffers import flexbuffers

from mcu_core.base import limits
from mcu_core.base.arrays import Array
from mcu_core.base.errors import ModelError
from mcu_core.frontend.importers.tflite.model import (
    DETECTION,
    FileModel,
    FileTensor,
    Node,
    Subgraph,
)

_MAX_RANK = 8
_MAX_NAME = 2000
# Tables may share their contents, so a small file could ask for any amount of work.
_MAX_ENTRIES = 25 * limits.MAX_GRAPH_NODES
# What reading outside the file, or nonsense inside it, raises.
_DAMAGE = (struct.error, ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


def _names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


_KINDS = _names(tflite.BuiltinOperator)
_OPTIONS = _names(tflite.BuiltinOptions)
_TYPES = {value: name.lower() for value, name in _names(tflite.TensorType).items()}
_NUMERIC = re.compile(r"u?int(8|16|32|64)|float(16|32|64)|bool")


def read_model(path: Path) -> FileModel:
    content = path.read_bytes()
    if content[4:8] != b"TFL3":
        raise ModelError(
            f"{path} is not a TFLite model: it lacks the identifier TFL3. Give the file that the "
            "TFLite converter wrote, not an archive, a C array or a Git LFS pointer."
        )
    try:
        return _Reader(content, path.name).model()
    except _DAMAGE as error:
        detail = f" ({error})" if isinstance(error, _InconsistentError) else ""
        raise ModelError(
            f"{path} is cut short or damaged{detail}. Copy or convert the model again."
        ) from None


class _InconsistentError(ValueError):
    """Damage that has a description for the user."""


def _text(raw: bytes | None) -> str:
    text = (raw or b"")[:_MAX_NAME].decode(errors="replace")
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def _array(vector: Any, dtype: str) -> Array:
    """The accessors give 0 for a vector that is absent."""
    return vector if isinstance(vector, np.ndarray) else np.zeros(0, dtype)


@cache
def _option_readers(table: str) -> dict[str, Any]:
    methods = inspect.getmembers(getattr(tflite, table), inspect.isfunction)
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", name.removesuffix("AsNumpy")).lower(): method
        for name, method in methods
        if method.__code__.co_argcount == 1 and not name.endswith(("Length", "IsNone"))
    }


class _Reader:
    def __init__(self, content: bytes, name: str) -> None:
        self._content, self._name = content, name
        self._root = tflite.Model.GetRootAs(content, 0)
        self._entries = 0
        self._unpacked: dict[tuple[int, int], Array] = {}

    def _count(self, count: int) -> range:
        self._entries += count
        if count > len(self._content):
            raise _InconsistentError("a list is longer than the file")
        if self._entries > _MAX_ENTRIES:
            raise ModelError(
                f"{self._name} is damaged, or has too many tensors and operators. The limit is "
                f"{limits.MAX_GRAPH_NODES:,} operators."
            )
        return range(count)

    def _pick(self, items: list[Any], index: int, what: str) -> Any:
        if not 0 <= index < len(items):
            raise _InconsistentError(f"it names {what} that it does not have")
        return items[index]

    def model(self) -> FileModel:
        root = self._root
        if root.Version() != 3:
            raise _InconsistentError(f"its schema version is {root.Version()}, not 3")
        kinds = [self._kind(root.OperatorCodes(i)) for i in self._count(root.OperatorCodesLength())]
        if "ethos-u" in kinds:
            raise ModelError(
                f"{self._name} was already compiled by Vela, and holds NPU commands in place of "
                "its layers. Give the file that went into Vela."
            )
        metadata = [root.Metadata(i).Name() for i in self._count(root.MetadataLength())]
        if b"COMPRESSION_METADATA" in metadata:
            raise ModelError(f"{self._name} has compressed weights. Give the uncompressed file.")
        tables = [root.Subgraphs(i) for i in self._count(root.SubgraphsLength())]
        tensors = [
            [self._tensor(table.Tensors(i), i) for i in self._count(table.TensorsLength())]
            for table in tables
        ]
        subgraphs = [self._subgraph(*pair, kinds) for pair in zip(tables, tensors, strict=True)]
        if not subgraphs or not subgraphs[0].inputs or not subgraphs[0].outputs:
            raise _InconsistentError("it has no input or no output")
        return FileModel(self._name, tuple(subgraphs), self._aliases(tensors[0]))

    def _kind(self, code: Any) -> str:
        code.Version()  # often the file's last bytes, so this notices a cut
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        if number == tflite.BuiltinOperator.CUSTOM:
            custom = _text(code.CustomCode())
            return custom if custom in (DETECTION, "ethos-u") else f"custom operator {custom}"
        return _KINDS.get(number, f"builtin operator {number}")

    def _aliases(self, tensors: list[FileTensor]) -> dict[str, FileTensor]:
        aliases = {}
        for signature in map(
            self._root.SignatureDefs, self._count(self._root.SignatureDefsLength())
        ):
            entries = [signature.Inputs(i) for i in self._count(signature.InputsLength())]
            entries += [signature.Outputs(i) for i in self._count(signature.OutputsLength())]
            for entry in entries if signature.SubgraphIndex() == 0 else ():
                aliases[_text(entry.Name())] = self._pick(tensors, entry.TensorIndex(), "a tensor")
        return aliases

    def _tensor(self, table: Any, index: int) -> FileTensor:
        name = _text(table.Name()) or f"tensor_{index}"
        sizes = _array(table.ShapeAsNumpy(), "int32")
        if sizes.size > _MAX_RANK or (sizes < 0).any():
            raise _InconsistentError(f"'{name}' has no valid shape")
        if table.Sparsity() is not None:
            raise ModelError(
                f"{self._name} stores '{name}' as a sparse tensor. Convert the model without "
                "Optimize.EXPERIMENTAL_SPARSITY."
            )
        shape, dtype = tuple(sizes.tolist()), _TYPES.get(table.Type(), "an unknown type")
        signature = _array(table.ShapeSignatureAsNumpy(), "int32")[: len(shape)]
        grid = table.Quantization()
        return FileTensor(
            name,
            shape,
            "int8" if dtype == "int4" else dtype,
            scales=_array(grid and grid.ScaleAsNumpy(), "float32"),
            zero_points=_array(grid and grid.ZeroPointAsNumpy(), "int64"),
            axis=grid.QuantizedDimension() if grid else 0,
            data=None if table.IsVariable() else self._data(table.Buffer(), name, shape, dtype),
            bits=4 if dtype == "int4" else 8,
            is_variable=table.IsVariable(),
            free_axes=tuple(np.flatnonzero(signature < 0).tolist()),
        )

    def _data(self, index: int, name: str, shape: tuple[int, ...], dtype: str) -> Array | None:
        """A view of the file's bytes, but for 4-bit weights."""
        if index >= max(self._root.BuffersLength(), 1):
            raise _InconsistentError(f"'{name}' names a buffer that the file does not have")
        size = math.prod(shape)
        if dtype != "int4" and not _NUMERIC.fullmatch(dtype):
            return None
        buffer = self._root.Buffers(index)
        raw = _array(buffer and buffer.DataAsNumpy(), "uint8")
        if buffer and buffer.Offset() > 1:  # the data follows the flatbuffer
            raw = np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())
        if not raw.size:
            return None if size else np.zeros(0, dtype).reshape(shape)
        if raw.size != ((size + 1) // 2 if dtype == "int4" else size * np.dtype(dtype).itemsize):
            raise _InconsistentError(f"the data of '{name}' does not fit its shape")
        if dtype != "int4":
            return raw.view(dtype).reshape(shape)
        if (index, size) not in self._unpacked:
            nibbles = np.stack([raw << 4, raw], axis=-1).view(np.int8) >> 4
            self._unpacked[index, size] = nibbles.ravel()[:size]
        return self._unpacked[index, size].reshape(shape)

    def _subgraph(self, table: Any, tensors: list[FileTensor], kinds: list[str]) -> Subgraph:
        def chosen(vector: Any, optional: bool = False) -> tuple[Any, ...]:
            indices = _array(vector, "int32")
            self._count(indices.size)
            return tuple(
                None if optional and index == -1 else self._pick(tensors, index, "a tensor")
                for index in indices.tolist()
            )

        nodes = []
        for index in self._count(table.OperatorsLength()):
            operator = table.Operators(index)
            kind = self._pick(kinds, operator.OpcodeIndex(), "an operator")
            inputs, outputs = (
                chosen(operator.InputsAsNumpy(), True),
                chosen(operator.OutputsAsNumpy()),
            )
            name = outputs[0].name if outputs else f"operator_{index}"
            nodes.append(Node(kind, name, inputs, outputs, self._options(operator, kind)))
        return Subgraph(chosen(table.InputsAsNumpy()), chosen(table.OutputsAsNumpy()), tuple(nodes))

    def _options(self, operator: Any, kind: str) -> dict[str, Any]:
        if kind == DETECTION:
            return self._detection_options(_array(operator.CustomOptionsAsNumpy(), "uint8"))
        table, name = operator.BuiltinOptions(), _OPTIONS.get(operator.BuiltinOptionsType(), "NONE")
        if table is None or name == "NONE":
            return {}
        options = getattr(tflite, name)()
        options.Init(table.Bytes, table.Pos)
        return {key: read(options) for key, read in _option_readers(name).items()}

    def _detection_options(self, raw: Array) -> dict[str, Any]:
        """A flexbuffer map of numbers."""
        table = flexbuffers.GetRoot(raw.tobytes()).AsMap
        entries = ((table.Keys[i].AsKey, table.Values[i]) for i in self._count(len(table)))
        return {key: x.Value for key, x in entries if x.IsNumeric or x.IsBool}
