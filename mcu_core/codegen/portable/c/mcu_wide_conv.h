/* NHWC convolutions with 64-bit sums: plain, grouped, dilated and transposed. */
#ifndef MCU_WIDE_CONV_H
#define MCU_WIDE_CONV_H

#include "mcu_wide.h"

/* Weights are [output][y][x][input of the group]. A linear layer is a 1x1 convolution. */
void mcu_wide_conv(const mcu_wide_params *params, const void *input, void *output,
                   const int8_t *weights, const int64_t *bias, const int32_t *rescales);

#endif
