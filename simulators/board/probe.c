/* Firmware for any Cortex-M that needs nothing of the chip but its memory map. The debugger stops
 * it at probe_halt, moves the bytes that the mailbox asks for, and lets it go on. */
#include <string.h>

#include "probe_model.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define SYSTICK_CONTROL REGISTER(0xE000E010)
#define VECTOR_TABLE REGISTER(0xE000ED08)
#define CONFIGURATION REGISTER(0xE000ED14)
#define COPROCESSOR_ACCESS REGISTER(0xE000ED88)
#define INVALIDATE_INSTRUCTION_CACHE REGISTER(0xE000EF50)

enum direction { TO_BOARD = 1, FROM_BOARD, FAULT };

volatile struct {
    uint32_t direction;
    const void *data; /* after a fault, the address of the instruction */
    uint32_t size;
} probe_mailbox;

extern char probe_bss_start[], probe_bss_end[], probe_stack_top[];

static uint8_t arena[ARENA_BYTES] __attribute__((aligned(16)));
static uint8_t state[STATE_BYTES + 1] __attribute__((aligned(16)));

__attribute__((noinline)) void probe_halt(void) { __asm__ volatile("nop" ::: "memory"); }

static void ask(enum direction direction, const void *data, size_t size)
{
    probe_mailbox.direction = direction;
    probe_mailbox.data = data;
    probe_mailbox.size = size;
    probe_halt();
}

static void receive(uint8_t *bytes, size_t count) { ask(TO_BOARD, bytes, count); }

static void send(const uint8_t *bytes, size_t count) { ask(FROM_BOARD, bytes, count); }

/* `frame` is what the core pushed when it took the exception. */
__attribute__((used)) static void report_fault(const void *const *frame)
{
    for (;;) ask(FAULT, frame[6], 0);
}

__attribute__((naked)) static void fault(void) { __asm__("mov r0, sp\n bl report_fault"); }

void probe_reset(void);

__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*handlers[15])(void);
} vectors = {probe_stack_top, {[0] = probe_reset, [1 ... 14] = fault}};

void probe_reset(void)
{
    /* Whatever ran before may have left interrupts on. */
    __asm__ volatile("cpsid i");
    SYSTICK_CONTROL = 0;
    VECTOR_TABLE = (uint32_t)&vectors;
#if __ARM_ARCH_ISA_THUMB == 2
    /* The instruction cache, branch prediction and the loop cache, where the core has them. The
     * data cache stays off, as the debugger may not see through it. */
    INVALIDATE_INSTRUCTION_CACHE = 0;
    CONFIGURATION |= 7u << 17;
    COPROCESSOR_ACCESS |= 0xFu << 20;
    __asm__ volatile("dsb\n isb" ::: "memory");
#endif
    memset(probe_bss_start, 0, (size_t)(probe_bss_end - probe_bss_start));
    for (;;) SERVE(arena, state, receive, send);
}
