/* TFLite Micro's logistic function and tanh, from steps of 1 / (3 * 4096) to Q15.
 * `table` has the logistic function in Q16, at 256 points that are a 24th apart. */
#ifndef MCU_TFLITE_SIGMOID_H
#define MCU_TFLITE_SIGMOID_H

#include <stdint.h>

static inline int32_t mcu_between_entries(const uint16_t *table, int32_t size, int32_t bits)
{
    table += size >> bits;
    return ((int32_t)table[0] << bits) + (size & ((1 << bits) - 1)) * (table[1] - table[0]);
}

static inline int32_t mcu_table_logistic(const uint16_t *table, int32_t value)
{
    const int32_t size = value < 0 ? -value : value;
    const int32_t upper = size >> 9 >= 255 ? 0x7fff << 10 : mcu_between_entries(table, size, 9);
    return (value >= 0 ? upper + 512 : (1 << 25) - upper + 511) >> 10;
}

static inline int32_t mcu_table_tanh(const uint16_t *table, int32_t value)
{
    const int32_t size = value < 0 ? -value : value;
    const int32_t upper = size >> 8 >= 255 ? 0xffff << 8 : mcu_between_entries(table, size, 8);
    return (value >= 0 ? upper - (1 << 23) + 128 : (1 << 23) - upper + 127) >> 8;
}

#endif
