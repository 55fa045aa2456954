#include "mcu_wide_softmax.h"

#include "mcu_arithmetic.h"

/* Saturates a value to int16, and interpolates between entries that are 128 apart. */
static int32_t look_up(const int16_t *table, int32_t value)
{
    value = mcu_clamp(value, INT16_MIN, INT16_MAX);
    table += 256 + (value >> 7);
    return table[0] + (((table[1] - table[0]) * (value & 127) + 64) >> 7);
}

void mcu_wide_softmax(const int16_t *input, int16_t *output, int32_t rows, int32_t length,
                      int32_t multiplier, int32_t shift, const int16_t *powers,
                      const int16_t *reciprocals)
{
    for (; rows > 0; --rows, input += length, output += length) {
        int32_t top = INT16_MIN, bits = 15;
        uint32_t total = 0;
        for (int32_t i = 0; i < length; ++i) {
            top = input[i] > top ? input[i] : top;
        }
        for (int32_t i = 0; i < length; ++i) {
            const int32_t power =
                look_up(powers, mcu_rescale(input[i] - top, multiplier, shift) + 32767);
            output[i] = (int16_t)power;
            total += (uint32_t)power;
        }
        while (total >> bits) {
            ++bits;
        }
        /* The total as 1 + x in Q16, with x from 0 to 1. */
        const int32_t mantissa = (int32_t)(((total << (31 - bits)) + 0x2000) >> 14);
        const int32_t reciprocal = look_up(reciprocals, mantissa - 0x18000);
        for (int32_t i = 0; i < length; ++i) {
            const int32_t share = (((output[i] * reciprocal) >> (bits - 2)) + 1) >> 1;
            output[i] = (int16_t)mcu_clamp(share, 0, INT16_MAX);
        }
    }
}
