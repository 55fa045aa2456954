/* Classifies frames of 64 floats from standard input, and writes each raw output to standard
 * output. On a board, the frames would come from a sensor. */
#include <stdio.h>

#include "digits.h"
#include "digits_convert.h"

static uint8_t arena[DIGITS_ARENA_BYTES] DIGITS_IN_ARENA;

int main(void)
{
    float frame[64];

    digits_init(NULL); /* this model has no state */
    while (fread(frame, sizeof frame, 1, stdin) == 1) {
        digits_quantize_input0(arena, frame);
        if (digits_invoke(arena, NULL) != 0) {
            return 1;
        }
        fwrite(digits_output(arena, 0), DIGITS_OUTPUT0_BYTES, 1, stdout);
    }
    return 0;
}
