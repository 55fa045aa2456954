"""Reads an ONNX file and its external data, and trusts nothing in either."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, external_data_helper, numpy_helper
from torch import Tensor

from mcu_core.base import limits
from mcu_core.base.errors import ModelError
from mcu_core.frontend.importers.onnx.call import Labels, require_small

OLDEST_OPSET = 7
_SMALLER_MODEL = "No microcontroller holds that: use a smaller model."

# Every float type is computed as float32. Integers take the nearest type that torch computes in.
DTYPES: dict[int, torch.dtype] = {
    **dict.fromkeys(
        (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16),
        torch.float32,
    ),
    **dict.fromkeys((TensorProto.INT8, TensorProto.INT4, TensorProto.INT2), torch.int8),
    **dict.fromkeys((TensorProto.UINT8, TensorProto.UINT4, TensorProto.UINT2), torch.uint8),
    **dict.fromkeys((TensorProto.INT32, TensorProto.UINT16), torch.int32),
    **dict.fromkeys((TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64), torch.int64),
    TensorProto.INT16: torch.int16,
    TensorProto.BOOL: torch.bool,
}


def type_name(element_type: int) -> str:
    known = element_type in TensorProto.DataType.values()
    return TensorProto.DataType.Name(element_type).lower() if known else f"type {element_type}"


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """The version of each domain. The standard domain is ""."""
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


class ModelFile:
    """A model, and the folder that holds its external data. A model in memory has no folder."""

    def __init__(self, source: Path | onnx.ModelProto) -> None:
        if isinstance(source, Path):
            self.name, self._folder = source.name, source.parent.resolve()
            self.model = self._parse(source)
        else:
            self.name, self._folder, self.model = "The ONNX model", None, source
        self._external_bytes = 0
        self.opsets = opsets_of(self.model.opset_import)
        if not self.model.graph.output or not self.opsets:
            raise self.damaged("it has no outputs or no opset")
        newest, version = onnx.defs.onnx_opset_version(), self.opsets.get("", OLDEST_OPSET)
        # skl2onnx declares opset 1 for a model that has only operators of another domain.
        is_used = any(node.domain in ("", "ai.onnx") for node in self.model.graph.node)
        if is_used and not OLDEST_OPSET <= version <= newest:
            raise ModelError(
                f"{self.name} has opset {version}, and opsets {OLDEST_OPSET} to {newest} are "
                "supported. Export it with one of those, or use onnx.version_converter."
            )

    def damaged(self, cause: str) -> ModelError:
        return ModelError(
            f"{self.name} is cut short, corrupt or not an ONNX model: {cause}. "
            "Export or download it again."
        )

    def _parse(self, path: Path) -> onnx.ModelProto:
        try:
            size = path.stat().st_size
            limits.check_size(path, size, limits.MAX_MODEL_FILE_BYTES, ModelError, _SMALLER_MODEL)
            return onnx.load_model_from_string(path.read_bytes())
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        except DecodeError:
            raise self.damaged("it cannot be parsed") from None

    def tensor(self, stored: TensorProto | onnx.SparseTensorProto) -> Tensor | Labels:
        if isinstance(stored, onnx.SparseTensorProto):
            return self._dense(stored)
        if stored.data_type == TensorProto.STRING:
            return Labels(len(stored.string_data))
        if stored.data_type not in DTYPES:
            raise ModelError(
                f"The tensor {stored.name!r} in {self.name} holds {type_name(stored.data_type)} "
                "values, which cannot be compiled. Export the model with float32 or integers."
            )
        if any(size < 0 for size in stored.dims):
            raise self.damaged(f"the tensor {stored.name!r} has a negative size")
        try:
            if external_data_helper.uses_external_data(stored):
                stored = self._with_external_data(stored)
            values = numpy_helper.to_array(stored)
        except (ValueError, TypeError, OverflowError):
            raise self.damaged(f"the data of {stored.name!r} does not fit its shape") from None
        dtype = str(DTYPES[stored.data_type]).removeprefix("torch.")
        with np.errstate(all="ignore"):
            return torch.from_numpy(values.astype(dtype))

    def _dense(self, sparse: onnx.SparseTensorProto) -> Tensor:
        values: Any = self.tensor(sparse.values)
        places: Any = self.tensor(sparse.indices)
        require_small(sparse.dims)
        dense = torch.zeros(tuple(sparse.dims), dtype=values.dtype)
        if places.dim() == 1:
            dense.view(-1)[places] = values
        else:
            dense[tuple(places.T)] = values
        return dense

    def _with_external_data(self, stored: TensorProto) -> TensorProto:
        entries = {entry.key: entry.value for entry in stored.external_data}
        path = self._external_path(entries.get("location", ""), stored.name)
        offset, available = int(entries.get("offset", 0)), path.stat().st_size
        length = int(entries.get("length", available - offset))
        if offset < 0 or length < 0 or offset + length > available:
            raise ModelError(
                f"{path} is cut short: it lacks the data of {stored.name!r}. "
                "Export or download the model again."
            )
        item_size = onnx.helper.tensor_dtype_to_np_dtype(stored.data_type).itemsize
        length = min(length, math.prod(stored.dims) * item_size)
        self._external_bytes += length
        what = f"The external data of {self.name}"
        limits.check_size(
            what, self._external_bytes, limits.MAX_WEIGHT_BYTES, ModelError, _SMALLER_MODEL
        )
        try:
            with path.open("rb") as file:
                file.seek(offset)
                data = file.read(length)
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
        return TensorProto(dims=stored.dims, data_type=stored.data_type, raw_data=data)

    def _external_path(self, location: str, tensor: str) -> Path:
        if self._folder is None:
            raise ModelError(
                f"The data of {tensor!r} is in another file. Pass the path of the model instead."
            )
        path = (self._folder / location).resolve()
        if Path(location).is_absolute() or not path.is_relative_to(self._folder):
            raise ModelError(
                f"{self.name} keeps the data of {tensor!r} in {location!r}, which is outside the "
                "model's folder. Save the model with its external data beside it."
            )
        if not path.is_file():
            raise ModelError(
                f"{self.name} keeps the data of {tensor!r} in {location!r}, which is missing. "
                "Put that file beside the model."
            )
        return path
