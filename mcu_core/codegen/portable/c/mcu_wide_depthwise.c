#include "mcu_wide_depthwise.h"

/* One channel's sum over `rows` by `columns` taps, from input value `first` on. */
static int64_t window_sum(const mcu_wide_params *params, const void *input, int32_t first,
                          const int8_t *weights, int32_t rows, int32_t columns)
{
    const int32_t outputs = params->groups * params->group_outputs;
    const int32_t across = params->x.dilation * params->groups;
    const int32_t down = params->y.dilation * params->x.input * params->groups;
    int64_t sum = 0;

    for (int32_t i = 0; i < rows; ++i) {
        int32_t value = first + i * down, tap = i * params->x.size * outputs;
        if (params->input_bytes == 2) {
            for (int32_t j = columns; j > 0; --j, value += across, tap += outputs) {
                sum += ((const int16_t *)input)[value] * weights[tap];
            }
        } else {
            for (int32_t j = columns; j > 0; --j, value += across, tap += outputs) {
                sum += (((const int8_t *)input)[value] + params->input_offset) * weights[tap];
            }
        }
    }
    return sum;
}

void mcu_wide_depthwise(const mcu_wide_params *params, const void *input, void *output,
                        const int8_t *weights, const int64_t *bias, const int32_t *rescales)
{
    const int32_t outputs = params->groups * params->group_outputs;
    int32_t written = 0;

    for (int32_t image = 0; image < params->batch; ++image) {
        for (int32_t y = 0; y < params->y.output; ++y) {
            const mcu_span rows = mcu_window_span(&params->y, y);
            const int32_t row = image * params->y.input + rows.position;
            for (int32_t x = 0; x < params->x.output; ++x) {
                const mcu_span columns = mcu_window_span(&params->x, x);
                const int32_t corner = (row * params->x.input + columns.position) * params->groups;
                const int32_t tap = rows.count > 0 && columns.count > 0
                                        ? (rows.tap * params->x.size + columns.tap) * outputs
                                        : 0;
                for (int32_t group = 0, channel = 0; group < params->groups; ++group) {
                    for (int32_t left = params->group_outputs; left > 0; --left, ++channel) {
                        const int64_t sum = window_sum(params, input, corner + group,
                                                       weights + tap + channel, rows.count,
                                                       columns.count);
                        mcu_wide_store(params, output, written++, sum + bias[channel],
                                       rescales + channel * params->rescale_step);
                    }
                }
            }
        }
    }
}
