"""The options of the `ethos-u` backend."""

from dataclasses import dataclass
from typing import Literal

from mcu_core import ir
from mcu_core.base.options import option
from mcu_core.compiler.integer_backend import IntegerOptions


@dataclass(frozen=True)
class EthosUOptions(IntegerOptions):
    system_config: str | None = option(
        None, "A System_Config of the Vela file. The default depends on the NPU's family."
    )
    memory_mode: str | None = option(
        None, "A Memory_Mode of the Vela file. The default depends on the NPU's family."
    )
    vela_config: str | None = option(None, "A Vela .ini file to use in place of Arm's.")
    host_core: str = option("cortex-m55", "The processor beside the NPU, which runs the C bundle.")
    io: Literal["int8", "float"] = option(
        "int8", "Whether model.pte takes and returns quantized integers, or converts on the CPU."
    )
    on_host: str = option(
        "", "Kinds of layer to keep on the host core, such as power or lstm, with commas between."
    )
    unroll_steps: int = option(512, "The most steps of LSTM and GRU layers, in all, on the NPU.")

    @property
    def host_kinds(self) -> set[str]:
        return {kind.strip() for kind in self.on_host.split(",")} - {""}

    def why_on_host(self, op: ir.Op) -> str | None:
        if op.kind.removeprefix("wide_") in self.host_kinds or op.kind in self.host_kinds:
            return "the option on_host names it"
        return None
