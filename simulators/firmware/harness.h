/* What the harness needs besides a board: the model, and a link to the Python side. */
#ifndef HARNESS_H
#define HARNESS_H

#include <stddef.h>
#include <stdint.h>

#define GUARD_BYTES 1024

/* `memory` has GUARD_BYTES before and after the `size` bytes that the model may use. */
struct region {
    uint8_t *memory;
    uint32_t size;
};

struct binding {
    struct region arena, state;
    uint32_t input_count, output_count;
    const uint32_t *sizes; /* of the inputs, then the outputs */
    void (*init)(void *state);
    void *(*input)(void *arena, int index);
    void *(*output)(void *arena, int index);
    int (*invoke)(void *arena, void *state);
};

extern const struct binding harness_binding;

/* Has the Python side run an NPU job. The regions are its weights, scratch and fast scratch. */
void harness_npu_job(const void *payload, uint32_t payload_size, void *const regions[3],
                     const size_t sizes[3]);

/* The link is the standard input and output of the process, or of its emulator. The firmware's
 * own bytes start after the greeting. Transfers return the bytes moved. */
#define GREETING "\x1a\r\nmcuflow\n"
void link_open(void);
size_t link_read(void *data, size_t size);
size_t link_write(const void *data, size_t size);
void link_exit(void) __attribute__((noreturn));

#endif
