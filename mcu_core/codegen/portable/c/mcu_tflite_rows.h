/* TFLite Micro's int8 functions that need a reciprocal, a logarithm or an inverse root.
 *
 * `powers` has the Q31 exponential, and `exponents` the Q5.26 exponent, of each distance below a
 * row's maximum that is less than `reach`. */
#ifndef MCU_TFLITE_ROWS_H
#define MCU_TFLITE_ROWS_H

#include <stdint.h>

void mcu_fine_softmax(const int8_t *input, int16_t *output, int32_t rows, int32_t length,
                      const int32_t *powers, int32_t reach);

void mcu_coarse_log_softmax(const int8_t *input, int8_t *output, int32_t rows, int32_t length,
                            const int32_t *powers, const int32_t *exponents, int32_t reach);

void mcu_l2_normalize(const int8_t *input, int8_t *output, int32_t rows, int32_t length,
                      int32_t zero_point);

/* The rescaled quotient of two centred int8 values. A divisor of 0 gives -256, 0 or 256. */
int32_t mcu_divide(int32_t x, int32_t y, int32_t multiplier, int32_t shift);

#endif
