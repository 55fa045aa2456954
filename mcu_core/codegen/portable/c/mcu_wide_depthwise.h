/* NHWC depthwise convolutions with 64-bit sums. */
#ifndef MCU_WIDE_DEPTHWISE_H
#define MCU_WIDE_DEPTHWISE_H

#include "mcu_wide.h"

/* Weights are [y][x][output]. `group_outputs` is the depth multiplier. */
void mcu_wide_depthwise(const mcu_wide_params *params, const void *input, void *output,
                        const int8_t *weights, const int64_t *bias, const int32_t *rescales);

#endif
