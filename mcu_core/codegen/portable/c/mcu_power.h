/* The bins of a spectrum, and functions of their 64-bit powers, such as a root or a logarithm. */
#ifndef MCU_POWER_H
#define MCU_POWER_H

#include <stdint.h>

typedef struct {
    int32_t re, im;
} mcu_complex;

/* A bin's power takes the place of its value. */
typedef union {
    mcu_complex value;
    uint64_t power;
} mcu_bin;

/* For a value that is not zero. */
static inline int32_t mcu_leading_zeros(uint32_t value)
{
#if defined(__GNUC__)
    return __builtin_clz(value);
#else
    int32_t count = 0;
    for (; value < 0x80000000u; value <<= 1) {
        ++count;
    }
    return count;
#endif
}

/* Interpolates in a table with 2^bits entries for each of `octaves` doublings from 2^first.
 * One entry before those is for all smaller values, and one after them for all larger ones. */
static inline int32_t mcu_curve(uint64_t value, const int32_t *table, int32_t first,
                                int32_t octaves, int32_t bits)
{
    const uint32_t high = (uint32_t)(value >> 32), low = (uint32_t)value;
    int32_t octave;
    uint32_t fraction; /* the 32 bits after the leading one */
    if (high != 0) {
        const int32_t zeros = mcu_leading_zeros(high);
        octave = 63 - first - zeros;
        fraction = (high << zeros << 1) | (low >> (31 - zeros));
    } else if (low != 0) {
        const int32_t zeros = mcu_leading_zeros(low);
        octave = 31 - first - zeros;
        fraction = low << zeros << 1;
    } else {
        return table[0];
    }
    if ((uint32_t)octave >= (uint32_t)octaves) {
        return table[octave < 0 ? 0 : 1 + (octaves << bits)];
    }
    const int32_t *const entry = table + 1 + (octave << bits) + (fraction >> 1 >> (31 - bits));
    const int32_t share = (int32_t)(fraction << bits >> 1);
    return entry[0] + (int32_t)(((int64_t)(entry[1] - entry[0]) * share) >> 31);
}

#endif
