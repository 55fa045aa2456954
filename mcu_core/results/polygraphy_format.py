"""Polygraphy's JSON layout for run results, read and written one iteration at a time."""

import base64
import codecs
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import ijson
import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError
from mcu_core.data.arrays import parse_npy
from mcu_core.results.iteration import IterationResult

_CLASS = "polygraphy_class"

Opener = Callable[[], IO[bytes]]


def encode_iteration(iteration: IterationResult) -> bytes:
    def lazy(array: Array) -> dict[str, Any]:
        buffer = io.BytesIO()
        np.save(buffer, np.asarray(array, order="C"), allow_pickle=False)
        values = {"array": base64.b64encode(buffer.getvalue()).decode(), _CLASS: "ndarray"}
        return {"values": values, _CLASS: "LazyArray"}

    record = {
        "outputs": {name: lazy(array) for name, array in iteration.items()},
        "runtime": iteration.runtime,
        "runner_name": iteration.runner_name,
        _CLASS: "IterationResult",
    }
    return json.dumps(record).encode()


def write(file: IO[bytes], runners: Iterable[tuple[str, Iterable[bytes]]]) -> None:
    """Writes each runner's name and encoded iterations."""
    file.write(b'{"lst": [')
    for position, (name, iterations) in enumerate(runners):
        file.write(b", " * (position > 0) + f"[{json.dumps(name)}, [".encode())
        for index, iteration in enumerate(iterations):
            file.write(b",\n" * (index > 0) + iteration)
        file.write(b"]]")
    file.write(f'], "{_CLASS}": "RunResults"}}\n'.encode())


def _not_results(where: str, cause: str) -> DataError:
    return DataError(
        f"{where} is not a file of run results: {cause}. Save it with `mcu run --save`."
    )


def _decode_iteration(record: Any, where: str) -> IterationResult:
    outputs = {}
    try:
        for name, lazy in record["outputs"].items():
            if "tensor" in lazy["values"]:
                raise DataError(
                    f"'{name}' in {where} is a pickled torch tensor, which is never read. "
                    "Save NumPy arrays instead."
                )
            outputs[name] = _decode_array(lazy["values"]["array"], f"'{name}' in {where}")
        runtime = None if record["runtime"] is None else float(record["runtime"])
        return IterationResult(outputs, runtime, str(record["runner_name"]))
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise _not_results(where, f"an iteration is malformed ({error!r})") from None


def _decode_array(text: str, where: str) -> Array:
    data = base64.b64decode(text, validate=True)
    return parse_npy(lambda: io.BytesIO(data), len(data), where).read_all().copy()


def _events(opener: Opener, where: str) -> Iterator[tuple[str, str, Any]]:
    try:
        with opener() as file:
            if file.read(3) != codecs.BOM_UTF8:
                file.seek(0)
            for event in ijson.parse(file, use_float=True):
                if len(event[0]) > 4096:
                    raise _not_results(where, "it nests too deeply")
                yield event
    except (ijson.JSONError, ValueError, OverflowError):
        raise _not_results(where, "it is truncated or is not JSON") from None
    except OSError as error:
        raise DataError(f"Cannot read {where}: {error.strerror}.") from None


def runner_names(opener: Opener, where: str) -> list[str]:
    """Reads the whole file once, so damage shows before any iteration is used."""
    names, shape, kind = [], [], None
    for prefix, event, value in _events(opener, where):
        if prefix == _CLASS:
            kind = value
        elif prefix in ("lst.item", "lst.item.item"):
            shape.append(event)
            if event == "string":
                names.append(value)
        elif prefix == "lst.item.item.item" and event not in ("start_map", "map_key", "end_map"):
            raise _not_results(where, "an iteration is malformed")
    entry = ["start_array", "string", "start_array", "end_array", "end_array"]
    if kind != "RunResults" or shape != entry * len(names):
        raise _not_results(where, "it holds other JSON")
    return names


def read_runner(opener: Opener, position: int, where: str) -> Iterator[IterationResult]:
    def own_events() -> Iterator[tuple[str, str, Any]]:
        entry = -1
        for prefix, event, value in _events(opener, where):
            entry += prefix == "lst.item" and event == "start_array"
            yield prefix if entry == position else "", event, value

    records = ijson.items(own_events(), "lst.item.item.item")
    return map(_decode_iteration, records, itertools.repeat(where))
