"""Every private name of ExecuTorch that this backend uses."""

from collections.abc import Sequence
from typing import Any

from mcu_core.base.upstream_logs import upstream_logs_hidden
from mcu_cortex_m.cmsis_nn.calls import InstructionSet


def buffer_bytes(function: str, instruction_set: InstructionSet, **sizes: Any) -> int:
    """Asks CMSIS-NN's own size function, which the executorch wheel holds."""
    from executorch.backends.cortex_m.library import cmsis_nn

    backend = getattr(cmsis_nn.Backend, instruction_set)
    size = getattr(cmsis_nn, f"{function}_buffer_size")
    return int(size(backend, cmsis_nn.DataType.A8W8, **sizes))


def file_schema() -> Any:
    """The module with a dataclass for each table of the .pte format."""
    with upstream_logs_hidden():
        from executorch.exir import schema

    return schema


def program_bytes(
    plans: Sequence[Any], constants: Sequence[bytes], state: Sequence[bytes]
) -> bytes:
    """A tensor's `data_buffer_idx` counts from 1 in `constants`, or in `state` if it is planned."""
    schema = file_schema()
    from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
    from executorch.exir.version import EXECUTORCH_SCHEMA_VERSION

    program = schema.Program(
        version=EXECUTORCH_SCHEMA_VERSION,
        execution_plan=list(plans),
        constant_buffer=[schema.Buffer(data) for data in (b"", *constants)],
        backend_delegate_data=[],
        segments=[],
        constant_segment=schema.SubsegmentOffsets(0, []),
    )
    mutable = [schema.Buffer(data) for data in (b"", *state)] if state else None
    with upstream_logs_hidden():
        return bytes(serialize_pte_binary(PTEFile(program, mutable), segment_alignment=16))
