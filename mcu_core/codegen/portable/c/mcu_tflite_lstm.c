#include "mcu_tflite_lstm.h"

#include "mcu_dot.h"
#include "mcu_move.h"
#include "mcu_tflite_sigmoid.h"
#include "mcu_wide.h"

static int32_t to_int16(int32_t value)
{
    return mcu_clamp(value, INT16_MIN, INT16_MAX);
}

/* Adds one source's share to each of a unit's gates, in Q12. */
static void project(int32_t *gates, const mcu_lstm_source *source, int32_t bytes,
                    const void *values, const uint8_t *weights, const int64_t *bias)
{
    uint32_t sums[4] = {0, 0, 0, 0};
    if (bytes == 1) {
        mcu_dot4(sums, values, weights, source->count, source->offset);
    }
    for (int32_t gate = 0; gate < 4; ++gate) {
        const int32_t *const rescale = &source->rescales[2 * gate];
        int64_t sum = bias[gate];
        if (bytes == 1) {
            gates[gate] += to_int16(
                mcu_rescale((int32_t)((uint32_t)sum + sums[gate]), rescale[0], rescale[1]));
            continue;
        }
        for (int32_t i = 0; i < source->count; ++i) {
            sum += ((const int16_t *)values)[i] * (weights[4 * i + gate] - 128);
        }
        gates[gate] += to_int16(mcu_wide_rescale(sum, rescale));
    }
}

/* Updates a unit's cell from its gates, and returns its hidden value. */
static int32_t update(const mcu_lstm_params *params, const uint16_t *table, const int32_t *gates,
                      int16_t *cell)
{
    const int32_t admit = mcu_table_logistic(table, 3 * to_int16(gates[0]));
    const int32_t forget = mcu_table_logistic(table, 3 * to_int16(gates[1]));
    const int32_t candidate = mcu_table_tanh(table, 3 * to_int16(gates[2]));
    const int32_t emit = mcu_table_logistic(table, 3 * to_int16(gates[3]));
    const int32_t kept = mcu_rescale(forget * *cell, params->keep_cell[0], params->keep_cell[1]);
    const int32_t added = mcu_rescale(admit * candidate, params->to_cell[0], params->to_cell[1]);

    *cell = (int16_t)mcu_clamp(to_int16(kept) + to_int16(added), params->cell_low, params->cell_high);
    const int32_t scaled = *cell * (3 << params->cell_up) + (1 << params->cell_down >> 1);
    const int32_t squashed = mcu_table_tanh(table, scaled >> params->cell_down);
    return mcu_finish((uint32_t)(squashed * emit), params->to_hidden, &params->range);
}

void mcu_sequence_lstm(const mcu_lstm_params *params, const mcu_lstm_weights *weights,
                       const void *input, const void *hidden, const int16_t *cell, void *output,
                       void *last_hidden, int16_t *last_cell)
{
    static const int64_t no_bias[4] = {0, 0, 0, 0};
    const int32_t bytes = params->bytes, inputs = params->input.count, units = params->hidden.count;
    const int8_t *x = input, *previous = hidden;
    int8_t *next = output;

    mcu_move(last_cell, cell, 2 * params->batch * units);
    for (int32_t step = 0; step < params->steps; ++step) {
        const int8_t *const written = next;
        for (int32_t row = 0; row < params->batch; ++row) {
            for (int32_t unit = 0; unit < units; ++unit, next += bytes) {
                int32_t gates[4] = {0, 0, 0, 0};
                project(gates, &params->input, bytes, x, weights->input + 4 * unit * inputs,
                        weights->bias + 4 * unit);
                project(gates, &params->hidden, bytes, previous + row * units * bytes,
                        weights->hidden + 4 * unit * units, no_bias);
                const int32_t value =
                    update(params, weights->sigmoids, gates, &last_cell[row * units + unit]);
                if (bytes == 2) {
                    *(int16_t *)(void *)next = (int16_t)value;
                } else {
                    *next = (int8_t)value;
                }
            }
            x += inputs * bytes;
        }
        previous = written;
    }
    mcu_move(last_hidden, previous, params->batch * units * bytes);
}
