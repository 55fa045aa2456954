/* TFLite's softmax from int16 to Q15. */
#ifndef MCU_WIDE_SOFTMAX_H
#define MCU_WIDE_SOFTMAX_H

#include <stdint.h>

/* Both tables have 513 entries. The output may be the input. */
void mcu_wide_softmax(const int16_t *input, int16_t *output, int32_t rows, int32_t length,
                      int32_t multiplier, int32_t shift, const int16_t *powers,
                      const int16_t *reciprocals);

#endif
