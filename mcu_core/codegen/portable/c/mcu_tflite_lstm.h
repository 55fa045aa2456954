/* TFLite Micro's LSTM, over a sequence [step][batch][input] of int8 or int16. */
#ifndef MCU_TFLITE_LSTM_H
#define MCU_TFLITE_LSTM_H

#include "mcu_arithmetic.h"

/* What the four gates take from the input, or from the hidden state. */
typedef struct {
    int32_t count, offset;
    int32_t rescales[8]; /* a pair for each gate: of `mcu_wide_rescale` for int16 */
} mcu_lstm_source;

typedef struct {
    int32_t steps, batch;
    int32_t bytes; /* of each value of the sequences and the hidden state: 1 or 2 */
    mcu_lstm_source input, hidden;
    int32_t keep_cell[2], to_cell[2], to_hidden[2];
    int32_t cell_up, cell_down; /* shifts from the cell to Q12 */
    int32_t cell_low, cell_high;
    mcu_range range;
} mcu_lstm_params;

/* Weights are [unit][input][gate] with 128 added, and the bias is [unit][gate]. */
typedef struct {
    const uint8_t *input, *hidden;
    const int64_t *bias;
    const uint16_t *sigmoids;
} mcu_lstm_weights;

void mcu_sequence_lstm(const mcu_lstm_params *params, const mcu_lstm_weights *weights,
                       const void *input, const void *hidden, const int16_t *cell, void *output,
                       void *last_hidden, int16_t *last_cell);

#endif
