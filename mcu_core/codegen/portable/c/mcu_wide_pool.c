#include "mcu_wide_pool.h"

#include "mcu_arithmetic.h"

/* One channel's result over `rows` by `columns` taps. */
static int32_t pool_window(const mcu_wide_pool_params *params, const int16_t *corner, int32_t rows,
                           int32_t columns)
{
    const int32_t across = params->x.dilation * params->channels;
    const int32_t down = params->y.dilation * params->x.input * params->channels;
    const int32_t count = rows * columns;
    int32_t result = params->average ? 0 : INT16_MIN;

    for (int32_t i = 0; i < rows; ++i) {
        for (int32_t j = 0; j < columns; ++j) {
            const int32_t value = corner[i * down + j * across];
            result = params->average ? result + value : value > result ? value : result;
        }
    }
    return params->average ? (result < 0 ? result - count / 2 : result + count / 2) / count : result;
}

void mcu_wide_pool(const mcu_wide_pool_params *params, const int16_t *input, int16_t *output)
{
    for (int32_t image = 0; image < params->batch; ++image) {
        for (int32_t y = 0; y < params->y.output; ++y) {
            const mcu_span rows = mcu_window_span(&params->y, y);
            const int32_t row = image * params->y.input + rows.position;
            for (int32_t x = 0; x < params->x.output; ++x) {
                const mcu_span columns = mcu_window_span(&params->x, x);
                const int16_t *corner =
                    input + (row * params->x.input + columns.position) * params->channels;
                for (int32_t left = params->channels; left > 0; --left) {
                    const int32_t result = pool_window(params, corner++, rows.count, columns.count);
                    *output++ = (int16_t)mcu_clamp(result, params->low, params->high);
                }
            }
        }
    }
}
