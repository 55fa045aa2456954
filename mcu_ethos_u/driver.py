"""The C with which a bundle calls Arm's Ethos-U core driver, and what its header says of that."""

import re
from collections.abc import Sequence
from typing import Any

from mcu_core.codegen.plan.schedule import CACHE_LINE, align
from mcu_ethos_u.vela import Vela, VelaResult

_DECLARATIONS = """\
/* From ethosu_driver.h of Arm's core driver. */
struct ethosu_driver;
struct ethosu_driver *ethosu_reserve_driver(void);
void ethosu_release_driver(struct ethosu_driver *driver);
int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, const int payload_size,
                     uint64_t *const addresses, const size_t *sizes, const int count, void *user);

#if {PREFIX}NPU_FAST_BYTES && !defined({PREFIX}NPU_FAST_FROM_DRIVER)
#ifdef __ELF__
__attribute__((section(".bss.ethos_u_fast")))
#endif
static uint8_t {prefix}npu_fast[{PREFIX}NPU_FAST_BYTES]
    __attribute__((aligned({PREFIX}ARENA_ALIGNMENT)));
#else
#define {prefix}npu_fast NULL
#endif

static int {prefix}npu_run(const void *payload, int payload_size, const void *weights,
                           size_t weights_size, void *scratch, size_t scratch_size,
                           size_t fast_size)
{{
    /* The driver replaces the third address if it was given fast memory. */
    uint64_t addresses[3];
    size_t sizes[3];
    struct ethosu_driver *const driver = ethosu_reserve_driver();
    const int count = fast_size ? 3 : 2;
    int status;
    if (driver == NULL) {{
        return -1;
    }}
    addresses[0] = (uintptr_t)weights;
    addresses[1] = (uintptr_t)scratch;
    addresses[2] = (uintptr_t){prefix}npu_fast;
    sizes[0] = weights_size;
    sizes[1] = scratch_size;
    sizes[2] = fast_size;
    status = ethosu_invoke_v3(driver, payload, payload_size, addresses, sizes, count, NULL);
    ethosu_release_driver(driver);
    return status;
}}"""

_HEADER = """\
/* The NPU must be an {accelerator}. Link Arm's Ethos-U core driver, call ethosu_init, and
 * route the NPU's interrupt to ethosu_irq_handler. If the driver fails, {prefix}invoke returns 3.
 *
 * Vela planned for {system}. The NPU must reach these there:
{places}
 * {PREFIX}WEIGHTS_SECTION and {PREFIX}ARENA_SECTION choose other sections.
 * Build the driver with {settings}.
 *
 * With a data cache, align the arena to {PREFIX}ARENA_ALIGNMENT. Define the driver's
 * ethosu_flush_dcache to clean a job's memory, and ethosu_invalidate_dcache to invalidate it. */
#define {PREFIX}NPU_PAYLOAD_BYTES {payload}
#define {PREFIX}NPU_WEIGHTS_BYTES {weights}
/* The bundle defines this buffer. If ethosu_init is given one of at least this size, define
 * {PREFIX}NPU_FAST_FROM_DRIVER to leave it out. */
#define {PREFIX}NPU_FAST_BYTES {fast}
#define {PREFIX}ARENA_ALIGNMENT {line}
#if !defined({PREFIX}ARENA_SECTION) && defined(__ELF__)
#define {PREFIX}ARENA_SECTION ".bss.ethos_u_arena"
#endif"""


def driver_call(job: VelaResult, prefix: str) -> dict[str, Any]:
    """The `call` and `declarations` of a job's kernel."""
    scratch = align(job.scratch_bytes, CACHE_LINE)
    arguments = f"payload, {len(job.commands)}, weights, {len(job.weights)}, scratch, {scratch}"
    call = f"{prefix}npu_run({arguments}, {job.fast_scratch_bytes})"
    return {
        "call": f"if ({call} != 0) {{\n    return 3;\n}}",
        "declarations": _DECLARATIONS.format(prefix=prefix, PREFIX=prefix.upper()),
    }


def header_text(jobs: Sequence[VelaResult], vela: Vela, name: str) -> str:
    fast = align(max(job.fast_scratch_bytes for job in jobs), CACHE_LINE)
    constants, arena, cache = vela.areas
    sections = [
        ("commands", ".rodata.ethos_u_payload", constants),
        ("weights", ".rodata.ethos_u_weights", constants),
        ("arena", ".bss.ethos_u_arena", arena),
        *([("fast buffer", ".bss.ethos_u_fast", cache)] if fast else []),
    ]
    # The driver's settings 0 and 1 choose the NPU's first port, and 2 and 3 its second.
    settings = {
        "NPU_QCONFIG": 2 * constants.port,
        "NPU_REGIONCFG_0": 2 * constants.port + 1,
        "NPU_REGIONCFG_1": 2 * arena.port,
        "NPU_REGIONCFG_2": 2 * cache.port + 1,
    }
    return _HEADER.format(
        accelerator=vela.accelerator,
        system=_plain(f"{vela.system_config} and {vela.memory_mode}"),
        prefix=f"{name}_",
        PREFIX=f"{name.upper()}_",
        places="\n".join(
            f" *   {what:<12} {where:<24} {_plain(area.memory)}" for what, where, area in sections
        ),
        settings=", ".join(f"{key}={value}" for key, value in settings.items()),
        payload=sum(len(job.commands) for job in jobs),
        weights=sum(len(job.weights) for job in jobs),
        fast=fast,
        line=CACHE_LINE,
    )


def _plain(text: str) -> str:
    """Names from the user's Vela file must not end the comment."""
    return re.sub(r"[^\w .-]", "_", text, flags=re.ASCII)
