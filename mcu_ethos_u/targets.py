"""Ethos-U NPUs, with the system that ExecuTorch assumes for each family."""

from mcu_core.base.errors import McuError, unknown_name
from mcu_core.model.targets import Target
from mcu_core.stages.registry import registry

# Family: MACs per cycle, then Vela's system configuration and memory mode.
_FAMILIES = {
    "u55": ((32, 64, 128, 256), "Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "u65": ((256, 512), "Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "u85": ((128, 256, 512, 1024, 2048), "Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
}

INSTRUCTION_SETS = tuple(f"ethos-{family}" for family in _FAMILIES)

TARGETS = tuple(
    Target(
        name=f"ethos-{family}-{macs}",
        description=f"Arm Ethos-{family.upper()} NPU, {macs} MACs per cycle",
        instruction_set=f"ethos-{family}",
        default_backend="ethos-u",
        properties={"macs": macs, "system_config": system_config, "memory_mode": memory_mode},
    )
    for family, (sizes, system_config, memory_mode) in _FAMILIES.items()
    for macs in sizes
)


def is_u85(target: Target) -> bool:
    """U85 has more operations than U55 and U65, which share theirs."""
    return target.instruction_set == "ethos-u85"


def host_core(name: str) -> Target:
    cores = {key: target for key, target in registry().targets.items() if target.toolchain}
    if name not in cores:
        raise McuError(unknown_name("host core", name, cores))
    return cores[name]


def accelerator(target: Target) -> str:
    """Vela's name for the NPU, which a plugin's own target need not share."""
    return f"{target.instruction_set}-{target.properties['macs']}"
