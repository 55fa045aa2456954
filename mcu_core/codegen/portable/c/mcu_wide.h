/* The 16x8 arithmetic of TFLite Micro and CMSIS-NN: 64-bit sums, and a rescale that rounds once. */
#ifndef MCU_WIDE_H
#define MCU_WIDE_H

#include "mcu_arithmetic.h"
#include "mcu_window.h"

/* A window over NHWC values. A depthwise convolution has a group for each input channel. */
typedef struct {
    int32_t batch, groups, group_inputs, group_outputs;
    int32_t input_bytes, output_bytes; /* 1 for int8, and 2 for int16 */
    int32_t input_offset;              /* 0 for int16 */
    int32_t transposed;
    int32_t wrapping;     /* sums wrap at 32 bits, and take `mcu_rescale` instead */
    int32_t rescale_step; /* 2 with a rescale for each channel, or else 0 */
    mcu_range range;
    mcu_axis y, x;
} mcu_wide_params;

/* `rescale` points at a Q15 multiplier, and the bits to shift out. Halves go up. */
static inline int32_t mcu_wide_rescale(int64_t sum, const int32_t *rescale)
{
    return ((int32_t)((sum * rescale[0]) >> (rescale[1] - 1)) + 1) >> 1;
}

/* Rescales a sum, and stores it as element `index` of the output. */
static inline void mcu_wide_store(const mcu_wide_params *params, void *output, int32_t index,
                                  int64_t sum, const int32_t *rescale)
{
    const mcu_range *const range = &params->range;
    const int32_t value =
        params->wrapping
            ? mcu_finish((uint32_t)sum, rescale, range)
            : mcu_stored(mcu_wide_rescale(sum, rescale), range->zero_point, range->low, range->high);
    if (params->output_bytes == 2) {
        ((int16_t *)output)[index] = (int16_t)value;
    } else {
        ((int8_t *)output)[index] = (int8_t)value;
    }
}

#endif
