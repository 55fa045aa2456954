"""Every private name of ExecuTorch that the .pte writer uses."""

from collections.abc import Sequence
from typing import Any

from mcu_core.base.upstream_logs import upstream_logs_hidden


def file_schema() -> Any:
    """The module with a dataclass for each table of the .pte format."""
    with upstream_logs_hidden():
        from executorch.exir import schema

    return schema


def compile_spec(key: str, value: bytes) -> Any:
    with upstream_logs_hidden():
        from executorch.exir.backend.compile_spec_schema import CompileSpec

    return CompileSpec(key, value)


def program_bytes(
    plans: Sequence[Any], constants: Sequence[bytes], state: Sequence[bytes], blobs: Sequence[bytes]
) -> bytes:
    """A tensor's `data_buffer_idx` counts from 1 in `constants`, or in `state` if it is planned."""
    schema = file_schema()
    from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
    from executorch.exir.version import EXECUTORCH_SCHEMA_VERSION

    program = schema.Program(
        version=EXECUTORCH_SCHEMA_VERSION,
        execution_plan=list(plans),
        constant_buffer=[schema.Buffer(data) for data in (b"", *constants)],
        backend_delegate_data=[schema.BackendDelegateInlineData(blob) for blob in blobs],
        segments=[],
        constant_segment=schema.SubsegmentOffsets(0, []),
    )
    mutable = [schema.Buffer(data) for data in (b"", *state)] if state else None
    with upstream_logs_hidden():
        return bytes(serialize_pte_binary(PTEFile(program, mutable), segment_alignment=16))
