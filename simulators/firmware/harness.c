/* Serves inferences to the Python side. protocol.py describes the messages. */
#include <string.h>

#include "board.h"
#include "harness.h"

enum command { INIT = 1, INVOKE, READ, RESUME };
enum flag { MEASURE = 1, INTERRUPTS = 2 };
enum reply { READY = 1, DONE, LAYER, FAILED, FAULT, NPU_JOB };

#define GUARD_VALUE 0xC3
#define STACK_PAINT 0x57AC57ACu
#define STACK_GUARD_WORDS 256
#define EMPTY_INSTRUCTIONS 2 /* set the result, and return */

#define OPTIONAL __attribute__((weak))
#define NOT_INLINED __attribute__((noinline))

static const struct binding *const model = &harness_binding;
static uint64_t layer_start;
/* The harness's own share of the first layer's count, and of the others'. */
static uint64_t layer_overhead[2];
static int calibrating;

OPTIONAL void board_counter_init(void) {}

OPTIONAL uint64_t board_instructions(uint64_t start, uint64_t end) { return end - start; }

OPTIONAL int board_interrupts(int enabled) { return !enabled; }

OPTIONAL int board_call(void *arena, void *state, int (*invoke)(void *, void *))
{
    return invoke(arena, state);
}

static void receive(void *data, size_t size)
{
    for (size_t done = 0, moved; done < size; done += moved)
        if (!(moved = link_read((char *)data + done, size - done))) link_exit();
}

static void send(const void *data, size_t size)
{
    for (size_t done = 0, moved; done < size; done += moved)
        if (!(moved = link_write((const char *)data + done, size - done))) link_exit();
}

static void reply(enum reply kind, uint32_t small, uint64_t large)
{
    const uint32_t words[4] = {kind, small, (uint32_t)large, (uint32_t)(large >> 32)};
    send(words, sizeof words);
}

static int stack_overflowed(void)
{
#ifndef HARNESS_HOSTED
    for (int i = 0; i < STACK_GUARD_WORDS; i++)
        if (board_stack_limit[i] != STACK_PAINT) return 1;
#endif
    return 0;
}

void harness_fault(const char *cause, uintptr_t pc, uintptr_t address)
{
    if (stack_overflowed()) cause = "a stack overflow"; /* any other fault followed from it */
    uint32_t length = 0;
    while (((const volatile char *)cause)[length]) length++;
    reply(FAULT, length, (uint64_t)(uint32_t)address << 32 | (uint32_t)pc);
    send(cause, length);
    link_exit();
}

void harness_npu_job(const void *payload, uint32_t payload_size, void *const regions[3],
                     const size_t sizes[3])
{
    const uint32_t words[3] = {(uint32_t)sizes[0], (uint32_t)sizes[1], (uint32_t)sizes[2]};
    reply(NPU_JOB, payload_size, 0);
    send(words, sizeof words);
    send(payload, payload_size);
    send(regions[0], sizes[0]);
    send(regions[1], sizes[1]);
    receive(regions[1], sizes[1]);
}

static uint8_t *usable(const struct region *region) { return region->memory + GUARD_BYTES; }

/* A model without state must accept NULL. */
static void *state(void) { return model->state.size ? usable(&model->state) : NULL; }

static void check_guard(const uint8_t *guard, const char *cause)
{
    for (int i = 0; i < GUARD_BYTES; i++)
        if (guard[i] != GUARD_VALUE) harness_fault(cause, 0, 0);
}

static void check_guards(void)
{
    check_guard(model->arena.memory, "a write before the start of the arena");
    check_guard(usable(&model->arena) + model->arena.size, "a write past the end of the arena");
    check_guard(model->state.memory, "a write before the start of the state");
    check_guard(usable(&model->state) + model->state.size, "a write past the end of the state");
    if (stack_overflowed()) harness_fault("a stack overflow", 0, 0);
}

static void set_guards(void)
{
    memset(model->arena.memory, GUARD_VALUE, model->arena.size + 2 * GUARD_BYTES);
    memset(model->state.memory, GUARD_VALUE, model->state.size + 2 * GUARD_BYTES);
#ifndef HARNESS_HOSTED
    for (int i = 0; i < STACK_GUARD_WORDS; i++) board_stack_limit[i] = STACK_PAINT;
#endif
}

static void *inside_arena(void *tensor, uint32_t size)
{
    uintptr_t offset = (uintptr_t)tensor - (uintptr_t)usable(&model->arena);
    if (offset > model->arena.size || size > model->arena.size - offset)
        harness_fault("an input or output that lies outside the arena", 0, 0);
    return tensor;
}

static NOT_INLINED void report_layer(int layer, uint64_t end)
{
    uint64_t instructions = board_instructions(layer_start, end);
    if (calibrating) {
        layer_overhead[layer > 0] = instructions;
        return;
    }
    check_guards();
    reply(LAYER, (uint32_t)layer, instructions - layer_overhead[layer > 0]);
    for (;;) {
        uint32_t words[4];
        receive(words, sizeof words);
        if (words[0] != READ) return;
        send(usable(words[1] ? &model->state : &model->arena) + words[2], words[3]);
    }
}

/* A bundle compiled with MCUFLOW_TRACE calls this after each layer. */
NOT_INLINED void mcuflow_trace(int layer)
{
    report_layer(layer, board_counter());
    layer_start = board_counter();
}

struct cost {
    uint64_t instructions;
    uintptr_t stack_mark; /* the lowest address written */
};

static uintptr_t stack_at_call;

static int empty(void *arena, void *state)
{
    (void)arena, (void)state;
    return 0;
}

static int find_stack(void *arena, void *state)
{
    stack_at_call = (uintptr_t)__builtin_dwarf_cfa();
    return empty(arena, state);
}

static int trace_nothing(void *arena, void *state)
{
    mcuflow_trace(0);
    mcuflow_trace(1);
    return empty(arena, state);
}

/* Everything is called through here, so that the harness's own share is always the same. */
static NOT_INLINED int call(int (*volatile invoke)(void *, void *), uint32_t flags,
                            struct cost *cost)
{
    volatile uint32_t *word = NULL;
#ifndef HARNESS_HOSTED
    if (flags & MEASURE)
        for (word = board_stack_limit; (uintptr_t)word < stack_at_call; word++) *word = STACK_PAINT;
#endif
    void *arena = usable(&model->arena), *kept = state();
    uint64_t start = layer_start = board_counter();
    int status = board_call(arena, kept, invoke);
    uint64_t end = board_counter();
#ifndef HARNESS_HOSTED
    if (flags & MEASURE)
        for (word = board_stack_limit; (uintptr_t)word < stack_at_call && *word == STACK_PAINT;)
            word++;
#endif
    (void)flags;
    cost->stack_mark = (uintptr_t)word;
    cost->instructions = board_instructions(start, end);
    return status;
}

static NOT_INLINED void invoke(uint32_t flags, int poison)
{
    uint8_t *arena = usable(&model->arena);
    const uint32_t *size = model->sizes;
    memset(arena, poison, model->arena.size);
    receive(state(), model->state.size);
    for (uint32_t i = 0; i < model->input_count; i++, size++)
        receive(inside_arena(model->input(arena, (int)i), *size), *size);

    struct cost cost, overhead = {0, 0};
    if (flags & MEASURE) {
        call(find_stack, 0, &cost);
        call(empty, 0, &overhead);
        calibrating = 1;
        call(trace_nothing, 0, &cost);
        calibrating = 0;
    }
    if (!board_interrupts(flags & INTERRUPTS))
        harness_fault("a request for timer interrupts, which this board does not have", 0, 0);
    int status = call(model->invoke, flags, &cost);
    board_interrupts(0);
    check_guards();
    if (status) {
        reply(FAILED, (uint32_t)status, 0);
        return;
    }

    reply(DONE, (uint32_t)(stack_at_call - cost.stack_mark),
          cost.instructions - overhead.instructions + EMPTY_INSTRUCTIONS);
    send(state(), model->state.size);
    for (uint32_t i = 0; i < model->output_count; i++, size++)
        send(inside_arena(model->output(arena, (int)i), *size), *size);
}

static void init(int poison)
{
    memset(usable(&model->state), poison, model->state.size);
    model->init(state());
    check_guards();
    reply(DONE, 0, 0);
    send(state(), model->state.size);
}

void harness_main(void)
{
    uint32_t count = model->input_count + model->output_count;
    link_open();
    send(GREETING, sizeof GREETING - 1);
    board_counter_init();
    set_guards();
    reply(READY, count, (uint64_t)model->state.size << 32 | model->arena.size);
    send(model->sizes, count * sizeof *model->sizes);
    for (;;) {
        uint32_t words[4];
        receive(words, sizeof words);
        if (words[0] == INIT) init((int)words[2]);
        else if (words[0] == INVOKE) invoke(words[1], (int)words[2]);
        else link_exit();
    }
}
