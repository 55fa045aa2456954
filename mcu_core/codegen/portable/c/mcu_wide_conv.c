#include "mcu_wide_conv.h"

#include "mcu_compiler.h"

/* So many products of an int16 and an int8 fit an int32. */
#define MCU_WIDE_RUN 256
/* Output channels that share one walk over the window. */
#define MCU_WIDE_LANES 8

static MCU_NOINLINE int32_t dot16(const int16_t *values, const int8_t *weights, int32_t count)
{
    int32_t sum = 0;
    for (; count >= 4; count -= 4, values += 4, weights += 4) {
        sum += values[0] * weights[0];
        sum += values[1] * weights[1];
        sum += values[2] * weights[2];
        sum += values[3] * weights[3];
    }
    for (; count > 0; --count) {
        sum += *values++ * *weights++;
    }
    return sum;
}

static MCU_NOINLINE int32_t dot8(const int8_t *values, const int8_t *weights, int32_t count,
                                 int32_t offset)
{
    int32_t sum = 0;
    for (; count > 0; --count) {
        sum += (*values++ + offset) * *weights++;
    }
    return sum;
}

/* Adds the products of `count` inputs from `first` on with each of `lanes` filters. */
static void accumulate(const mcu_wide_params *params, int64_t *sums, int32_t lanes,
                       const void *input, int32_t first, const int8_t *weights, int32_t count)
{
    const int32_t filter_size = params->y.size * params->x.size * params->group_inputs;
    for (; count > 0; count -= MCU_WIDE_RUN, first += MCU_WIDE_RUN) {
        const int32_t run = count < MCU_WIDE_RUN ? count : MCU_WIDE_RUN;
        for (int32_t lane = 0; lane < lanes; ++lane) {
            const int8_t *const filter = weights + lane * filter_size;
            sums[lane] += params->input_bytes == 2
                              ? dot16((const int16_t *)input + first, filter, run)
                              : dot8((const int8_t *)input + first, filter, run,
                                     params->input_offset);
        }
        weights += run;
    }
}

/* The input that a tap joins to output `index`, or -1 if there is none. */
static int32_t source_of(const mcu_axis *axis, int32_t index, int32_t tap, int32_t transposed)
{
    int32_t position = index * axis->stride - axis->padding + tap * axis->dilation;
    if (transposed) {
        const int32_t reach = index + axis->padding - tap * axis->dilation;
        position = reach >= 0 && reach % axis->stride == 0 ? reach / axis->stride : -1;
    }
    return position >= 0 && position < axis->input ? position : -1;
}

/* Adds the window at output pixel (y, x). `first` is the group's first value in the image. */
static void add_window(const mcu_wide_params *params, int64_t *sums, int32_t lanes,
                       const void *input, int32_t first, const int8_t *weights, int32_t y,
                       int32_t x)
{
    const int32_t depth = params->group_inputs, channels = params->groups * depth;
    /* Then the taps of a row are one run of values, in the input as in the weights. */
    const int dense = params->groups == 1 && params->x.dilation == 1 && !params->transposed;

    for (int32_t i = 0; i < params->y.size; ++i) {
        const int32_t row = source_of(&params->y, y, i, params->transposed);
        for (int32_t j = 0; row >= 0 && j < params->x.size;) {
            const int32_t column = source_of(&params->x, x, j, params->transposed);
            int32_t taps = 1;
            if (column >= 0) {
                if (dense) {
                    taps = mcu_clamp(params->x.input - column, 1, params->x.size - j);
                }
                accumulate(params, sums, lanes, input,
                           first + (row * params->x.input + column) * channels,
                           weights + (i * params->x.size + j) * depth, taps * depth);
            }
            j += taps;
        }
    }
}

void mcu_wide_conv(const mcu_wide_params *params, const void *input, void *output,
                   const int8_t *weights, const int64_t *bias, const int32_t *rescales)
{
    const int32_t depth = params->group_inputs;
    const int32_t filter_size = params->y.size * params->x.size * depth;
    const int32_t image_size = params->y.input * params->x.input * params->groups * depth;
    int32_t written = 0;

    for (int32_t image = 0; image < params->batch; ++image) {
        for (int32_t y = 0; y < params->y.output; ++y) {
            for (int32_t x = 0; x < params->x.output; ++x) {
                for (int32_t group = 0, channel = 0; group < params->groups; ++group) {
                    for (int32_t left = params->group_outputs; left > 0; left -= MCU_WIDE_LANES) {
                        const int32_t lanes = left < MCU_WIDE_LANES ? left : MCU_WIDE_LANES;
                        int64_t sums[MCU_WIDE_LANES];
                        for (int32_t lane = 0; lane < lanes; ++lane) {
                            sums[lane] = bias[channel + lane];
                        }
                        add_window(params, sums, lanes, input, image * image_size + group * depth,
                                   weights + channel * filter_size, y, x);
                        for (int32_t lane = 0; lane < lanes; ++lane, ++channel) {
                            mcu_wide_store(params, output, written++, sums[lane],
                                           rescales + channel * params->rescale_step);
                        }
                    }
                }
            }
        }
    }
}
