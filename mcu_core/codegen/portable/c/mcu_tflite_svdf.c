#include "mcu_tflite_svdf.h"

#include "mcu_dot.h"

/* Drops a filter's oldest value, appends `newest`, and returns the weighted sum of its memory. */
#define MCU_REMEMBER(name, type)                                                                  \
    static uint32_t name(const mcu_svdf_params *params, const type *old, type *next,              \
                         const type *weights, int32_t newest)                                     \
    {                                                                                             \
        const int32_t last = params->memory - 1, zero_point = params->state_zero_point;           \
        uint32_t sum = 0;                                                                         \
        for (int32_t i = 0; i < last; ++i) {                                                      \
            next[i] = old[i + 1];                                                                 \
            sum += (uint32_t)(next[i] - zero_point) * (uint32_t)weights[i];                       \
        }                                                                                         \
        next[last] = (type)(newest + zero_point);                                                 \
        return sum + (uint32_t)(next[last] - zero_point) * (uint32_t)weights[last];               \
    }

MCU_REMEMBER(remember8, int8_t)
MCU_REMEMBER(remember16, int16_t)

void mcu_svdf(const mcu_svdf_params *params, const int8_t *input, const void *state, int8_t *output,
              void *next_state, const uint8_t *feature_weights, const void *time_weights,
              const int32_t *bias)
{
    for (int32_t row = 0, at = 0; row < params->batch; ++row, input += params->inputs) {
        for (int32_t unit = 0, filter = 0; unit < params->units; ++unit) {
            uint32_t sum = (uint32_t)bias[unit];
            for (int32_t left = params->rank; left > 0; --left, ++filter, at += params->memory) {
                const int32_t first_weight = filter * params->memory;
                uint32_t feature = 0;
                mcu_dot1(&feature, input, feature_weights + filter * params->inputs, params->inputs,
                         params->input_offset);
                const int32_t newest =
                    mcu_rescale((int32_t)feature, params->to_state[0], params->to_state[1]);
                if (params->state_bytes == 2) {
                    sum += remember16(params, (const int16_t *)state + at, (int16_t *)next_state + at,
                                      (const int16_t *)time_weights + first_weight,
                                      mcu_clamp(newest, INT16_MIN, INT16_MAX));
                } else {
                    sum += remember8(params, (const int8_t *)state + at, (int8_t *)next_state + at,
                                     (const int8_t *)time_weights + first_weight,
                                     mcu_clamp(newest, INT8_MIN, INT8_MAX));
                }
            }
            *output++ = (int8_t)mcu_finish(sum, params->rescale, &params->range);
        }
    }
}
