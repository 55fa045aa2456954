/* One step of TFLite Micro's SVDF layer. */
#ifndef MCU_TFLITE_SVDF_H
#define MCU_TFLITE_SVDF_H

#include "mcu_arithmetic.h"

typedef struct {
    int32_t batch, inputs, units, rank, memory;
    int32_t input_offset;
    int32_t state_bytes; /* of each value of the states and the time weights: 1 or 2 */
    int32_t state_zero_point;
    int32_t to_state[2], rescale[2];
    mcu_range range;
} mcu_svdf_params;

/* The feature weights are [filter][input], with 128 added. */
void mcu_svdf(const mcu_svdf_params *params, const int8_t *input, const void *state, int8_t *output,
              void *next_state, const uint8_t *feature_weights, const void *time_weights,
              const int32_t *bias);

#endif
