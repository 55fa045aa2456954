/* Max and average pools on NHWC int16. Padding is ignored. */
#ifndef MCU_WIDE_POOL_H
#define MCU_WIDE_POOL_H

#include "mcu_window.h"

typedef struct {
    int32_t batch, channels, average, low, high;
    mcu_axis y, x;
} mcu_wide_pool_params;

void mcu_wide_pool(const mcu_wide_pool_params *params, const int16_t *input, int16_t *output);

#endif
