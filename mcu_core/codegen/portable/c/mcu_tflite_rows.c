#include "mcu_tflite_rows.h"

#include "mcu_arithmetic.h"

#define MCU_ROOT_HALF 1518500250 /* sqrt(1/2) in Q31 */

static int32_t bit_length(int32_t value)
{
    int32_t bits = 0;
    for (; value > 0; value >>= 1) {
        ++bits;
    }
    return bits;
}

/* A left shift that saturates. */
static int32_t shift_up(int32_t value, int32_t bits)
{
    return value > INT32_MAX >> bits   ? INT32_MAX
           : value < INT32_MIN >> bits ? INT32_MIN
                                       : (int32_t)((uint32_t)value << bits);
}

/* A right shift by at least one bit, with halves away from zero. */
static int32_t shift_down(int32_t value, int32_t bits)
{
    return bits > 32 ? 0 : ((((value + (value >> 31)) >> (bits - 1)) + 1) >> 1);
}

/* 1 / (2 * half) in Q31, for a Q31 `half` of about 0.5 to 1: three Newton steps in Q2.29. */
static int32_t invert_twice(int32_t half)
{
    int32_t x = 1515870810 + mcu_multiply(half, -1010580540); /* 48/17 - 32/17 * half */
    for (int step = 0; step < 3; ++step) {
        x += 4 * mcu_multiply(x, (1 << 29) - mcu_multiply(half, x));
    }
    return shift_up(x, 1);
}

/* From Q12.19 to Q5.26. It splits off a power of sqrt(2), and takes a rational function. */
static int32_t logarithm(int32_t value)
{
    const int32_t centre = 1805811301; /* 2^(-1/4) */
    const int32_t bits = bit_length(value);
    const int32_t lower_bits = bit_length(mcu_multiply(value, MCU_ROOT_HALF));
    const int32_t rest = mcu_clamp(shift_up(mcu_multiply(value << (31 - bits), MCU_ROOT_HALF), 1),
                                   0, shift_up(value, 31 - lower_bits));
    const int32_t quarters = lower_bits == bits ? 4 * (bits - 19) - 1 : 4 * (bits - 20) + 1;
    const int32_t mean = (int32_t)(((uint32_t)rest + (uint32_t)centre + 1) >> 1);
    const int32_t distance = 2 * (rest - centre), square = mcu_multiply(distance, distance);
    const int32_t above =
        mcu_multiply(distance, rest) + mcu_multiply(mcu_multiply(distance, square), 117049297);
    const int32_t below = mcu_multiply(mean, 1057819769 + distance + mcu_multiply(square, 127690142)) +
                          mcu_multiply(distance, 638450708);
    const int32_t fraction = mcu_multiply(shift_down(above, 6), invert_twice((below >> 1) + (1 << 30)));
    return shift_up(mcu_multiply(quarters * (1 << 23), 1488522236 /* ln 2 */) + fraction, 1);
}

/* The row's total of powers in Q12.19, and its maximum. */
static int32_t total_of(const int8_t *row, int32_t length, const int32_t *powers, int32_t reach,
                        int32_t *top)
{
    int32_t total = 0;
    *top = INT8_MIN;
    for (int32_t i = 0; i < length; ++i) {
        *top = row[i] > *top ? row[i] : *top;
    }
    for (int32_t i = 0; i < length; ++i) {
        total += *top - row[i] < reach ? shift_down(powers[*top - row[i]], 12) : 0;
    }
    return total;
}

void mcu_fine_softmax(const int8_t *input, int16_t *output, int32_t rows, int32_t length,
                      const int32_t *powers, int32_t reach)
{
    for (; rows > 0; --rows, input += length, output += length) {
        int32_t top;
        const int32_t total = total_of(input, length, powers, reach, &top);
        const int32_t bits = bit_length(total), scale = invert_twice(total << (31 - bits));
        for (int32_t i = 0; i < length; ++i) {
            const int32_t power = top - input[i] < reach ? powers[top - input[i]] : 0;
            const int32_t share = shift_down(mcu_multiply(power, scale), bits - 5);
            output[i] = (int16_t)(mcu_clamp(share, 0, 65535) - 32768);
        }
    }
}

void mcu_coarse_log_softmax(const int8_t *input, int8_t *output, int32_t rows, int32_t length,
                            const int32_t *powers, const int32_t *exponents, int32_t reach)
{
    for (; rows > 0; --rows, input += length, output += length) {
        int32_t top;
        const int32_t of_total = logarithm(total_of(input, length, powers, reach, &top));
        for (int32_t i = 0; i < length; ++i) {
            /* Anything below -16 gives the lowest output. */
            const int32_t exponent = top - input[i] < reach ? exponents[top - input[i]] : INT32_MIN;
            const int32_t steps = shift_down(mcu_clamp(exponent, -(17 << 26), 0) - of_total, 22);
            output[i] = (int8_t)mcu_stored(steps, 127, INT8_MIN, INT8_MAX);
        }
    }
}

/* 1 / sqrt(value) as a multiplier and a shift, by five Newton steps in Q3.28. */
static int32_t inverse_root(int32_t value, int32_t *shift)
{
    const int32_t pairs = (29 - bit_length(value)) >> 1;
    const int32_t half = shift_down((pairs < 0 ? value >> 2 : value << 2 * pairs) >> 1, 1);
    int32_t x = 1 << 28;
    *shift = value <= 1 || pairs > 11 ? 0 : pairs - 11;
    if (value <= 1) {
        return INT32_MAX;
    }
    for (int step = 0; step < 5; ++step) {
        const int32_t cube = shift_up(mcu_multiply(mcu_multiply(x, x), x), 6);
        x = shift_up(mcu_multiply(x, 3 << 27) - mcu_multiply(half, cube), 3);
    }
    return mcu_multiply(x, MCU_ROOT_HALF) << (pairs > 11 ? pairs - 11 : 0);
}

void mcu_l2_normalize(const int8_t *input, int8_t *output, int32_t rows, int32_t length,
                      int32_t zero_point)
{
    for (; rows > 0; --rows, input += length, output += length) {
        int32_t squares = 0, shift;
        for (int32_t i = 0; i < length; ++i) {
            squares += (input[i] - zero_point) * (input[i] - zero_point);
        }
        const int32_t root = inverse_root(squares, &shift);
        for (int32_t i = 0; i < length; ++i) {
            const int32_t scaled = mcu_rescale(input[i] - zero_point, root, shift + 7);
            output[i] = (int8_t)mcu_clamp(scaled, INT8_MIN, INT8_MAX);
        }
    }
}

int32_t mcu_divide(int32_t x, int32_t y, int32_t multiplier, int32_t shift)
{
    if (y == 0) {
        return 256 * mcu_clamp(x, -1, 1);
    }
    if (y < 0) {
        x = -x;
        y = -y;
    }
    const int32_t bits = bit_length(y), headroom = 31 - bit_length(x < 0 ? ~x : x);
    const int32_t quotient =
        mcu_multiply((int32_t)((uint32_t)x << headroom), invert_twice(y << (31 - bits)));
    return shift_down(mcu_multiply(quotient, multiplier), bits - 1 + headroom - shift);
}
