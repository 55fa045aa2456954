ENTRY(probe_reset)

SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text .text.*) *(.rodata .rodata.*) } > CODE
    .ARM.exidx : { *(.ARM.exidx*) } > CODE
    /* The debugger puts initial values straight into RAM. */
    .data : { *(.data .data.*) } > RAM
    .bss (NOLOAD) : ALIGN(4) {
        probe_bss_start = .;
        *(.bss .bss.* COMMON)
        probe_bss_end = .;
        . += LEAST_STACK_BYTES;
    } > RAM
    probe_stack_top = ORIGIN(RAM) + LENGTH(RAM);
}
