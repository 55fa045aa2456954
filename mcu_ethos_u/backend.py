"""The three stages of the `ethos-u` backend. Each imports what it needs when it runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import TYPE_CHECKING

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import McuError, ModelError
from mcu_core.model.artifacts import Artifact
from mcu_core.model.targets import Target
from mcu_core.stages.backend import Backend
from mcu_core.stages.context import Context
from mcu_ethos_u.errors import summary
from mcu_ethos_u.options import EthosUOptions
from mcu_ethos_u.targets import INSTRUCTION_SETS
from mcu_ethos_u.vela import Vela

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram, QuantizedProgram
    from mcu_ethos_u.delegated import DelegatedProgram


class EthosUBackend(Backend["DelegatedProgram"]):
    name = "ethos-u"
    description = "An ExecuTorch .pte with Vela's command streams, and their TOSA"
    Options = EthosUOptions
    simulators = ("npu", "tosa")
    expected_failures = MappingProxyType(
        dict.fromkeys(
            ("operator.embedding", "network.embedding_tokens"),
            "The table lookup of an embedding runs on the CPU.",
        )
    )

    def supports(self, target: Target) -> bool:
        return target.instruction_set in INSTRUCTION_SETS

    def quantize(
        self, program: FloatProgram, calibration: Calibration, context: Context
    ) -> QuantizedProgram:
        Vela.configure(context.target, context.options)  # refuse bad options before slow work
        from mcu_ethos_u.quantizer import quantize

        with _explained("quantize"):
            return quantize(program, calibration, context)

    def passes(self, program: QuantizedProgram, context: Context) -> DelegatedProgram:
        from mcu_ethos_u.lowering import lower

        with _explained("lower"):
            return lower(program, context)

    def serialize(self, lowered: DelegatedProgram, context: Context) -> Sequence[Artifact]:
        from mcu_ethos_u.serialize import serialize

        with _explained("write"):
            return serialize(lowered)


@contextmanager
def _explained(verb: str) -> Iterator[None]:
    """An upstream failure that no fallback can get around still ends in one clear error."""
    try:
        yield
    except (McuError, OSError, MemoryError, Warning):
        raise
    except Exception as error:
        raise ModelError(
            f"ExecuTorch cannot {verb} this model for Ethos-U ({summary(error)}). Look for an "
            "unusual operator or dtype in it. MCU_VERBOSE=1 shows more."
        ) from error
