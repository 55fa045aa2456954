/* The steps of a fixed-point FFT of real samples. Layers call them with constant sizes.
 *
 * The samples are taken in pairs, as complex numbers. Stages transform those in place, and the
 * split then turns the result into bins. Each stage divides by its radix, rounded up to a power of
 * two, so that nothing overflows. Twiddle factors are pairs of int32 that include that division. */
#ifndef MCU_FFT_H
#define MCU_FFT_H

#include "mcu_power.h"

#if defined(__GNUC__)
#define MCU_FFT_INLINE static inline __attribute__((always_inline))
#else
#define MCU_FFT_INLINE static inline
#endif

MCU_FFT_INLINE mcu_complex mcu_pair(int32_t re, int32_t im)
{
    const mcu_complex result = {re, im};
    return result;
}

MCU_FFT_INLINE mcu_complex mcu_plus(mcu_complex a, mcu_complex b)
{
    return mcu_pair(a.re + b.re, a.im + b.im);
}

MCU_FFT_INLINE mcu_complex mcu_minus(mcu_complex a, mcu_complex b)
{
    return mcu_pair(a.re - b.re, a.im - b.im);
}

MCU_FFT_INLINE mcu_complex mcu_shifted(mcu_complex a, int shift)
{
    return mcu_pair(a.re >> shift, a.im >> shift);
}

/* The complex product over 2^32. */
MCU_FFT_INLINE mcu_complex mcu_rotated(mcu_complex a, const int32_t *twiddle)
{
    const int32_t re = twiddle[0], im = twiddle[1];
    return mcu_pair((int32_t)(((int64_t)a.re * re + (int64_t)a.im * -im) >> 32),
                    (int32_t)(((int64_t)a.re * im + (int64_t)a.im * re) >> 32));
}

/* A weighted sum with Q31 weights. */
MCU_FFT_INLINE mcu_complex mcu_mixed(mcu_complex a, int32_t weight, mcu_complex b, int32_t other)
{
    return mcu_pair((int32_t)(((int64_t)a.re * weight + (int64_t)b.re * other) >> 31),
                    (int32_t)(((int64_t)a.im * weight + (int64_t)b.im * other) >> 31));
}

/* Stores middle - i * side, and middle + i * side. */
MCU_FFT_INLINE void mcu_store_sides(mcu_bin *first, mcu_bin *last, mcu_complex middle,
                                    mcu_complex side)
{
    first->value = mcu_pair(middle.re + side.im, middle.im - side.re);
    last->value = mcu_pair(middle.re - side.im, middle.im + side.re);
}

/* One input of a butterfly. The first leg and the first stage have no rotation. */
MCU_FFT_INLINE mcu_complex mcu_leg(const mcu_bin *at, int32_t span, const int32_t *twiddles,
                                   int leg, int shift)
{
    const mcu_complex value = at[leg * span].value;
    return leg == 0 || span == 1 ? mcu_shifted(value, shift)
                                 : mcu_rotated(value, twiddles + 2 * (leg - 1));
}

MCU_FFT_INLINE void mcu_butterfly2(mcu_bin *at, int32_t span, const int32_t *twiddles)
{
    const mcu_complex b = mcu_leg(at, span, twiddles, 1, 1), a = mcu_leg(at, span, twiddles, 0, 1);
    at[0].value = mcu_plus(a, b);
    at[span].value = mcu_minus(a, b);
}

MCU_FFT_INLINE void mcu_butterfly3(mcu_bin *at, int32_t span, const int32_t *twiddles)
{
    const int32_t sine = 1859775393; /* of a third of a turn */
    const mcu_complex b = mcu_leg(at, span, twiddles, 1, 2), c = mcu_leg(at, span, twiddles, 2, 2);
    const mcu_complex sum = mcu_plus(b, c), side = mcu_mixed(mcu_minus(b, c), sine, c, 0);
    const mcu_complex a = mcu_leg(at, span, twiddles, 0, 2);
    at[0].value = mcu_plus(a, sum);
    mcu_store_sides(at + span, at + 2 * span, mcu_minus(a, mcu_shifted(sum, 1)), side);
}

MCU_FFT_INLINE void mcu_butterfly4(mcu_bin *at, int32_t span, const int32_t *twiddles)
{
    const mcu_complex b = mcu_leg(at, span, twiddles, 1, 2), d = mcu_leg(at, span, twiddles, 3, 2);
    const mcu_complex odd = mcu_plus(b, d), side = mcu_minus(b, d);
    const mcu_complex c = mcu_leg(at, span, twiddles, 2, 2), a = mcu_leg(at, span, twiddles, 0, 2);
    at[0].value = mcu_plus(mcu_plus(a, c), odd);
    at[2 * span].value = mcu_minus(mcu_plus(a, c), odd);
    mcu_store_sides(at + span, at + 3 * span, mcu_minus(a, c), side);
}

MCU_FFT_INLINE void mcu_butterfly5(mcu_bin *at, int32_t span, const int32_t *twiddles)
{
    /* Of one and two fifths of a turn. */
    const int32_t cos1 = 663608942, cos2 = -1737350766, sin1 = 2042378317, sin2 = 1262259218;
    const mcu_complex b = mcu_leg(at, span, twiddles, 1, 3), e = mcu_leg(at, span, twiddles, 4, 3);
    const mcu_complex c = mcu_leg(at, span, twiddles, 2, 3), d = mcu_leg(at, span, twiddles, 3, 3);
    const mcu_complex a = mcu_leg(at, span, twiddles, 0, 3);
    const mcu_complex outer = mcu_plus(b, e), outer_gap = mcu_minus(b, e);
    const mcu_complex inner = mcu_plus(c, d), inner_gap = mcu_minus(c, d);
    at[0].value = mcu_plus(a, mcu_plus(outer, inner));
    mcu_store_sides(at + span, at + 4 * span, mcu_plus(a, mcu_mixed(outer, cos1, inner, cos2)),
                    mcu_mixed(outer_gap, sin1, inner_gap, sin2));
    mcu_store_sides(at + 2 * span, at + 3 * span, mcu_plus(a, mcu_mixed(outer, cos2, inner, cos1)),
                    mcu_mixed(outer_gap, sin2, inner_gap, -sin1));
}

/* Joins each `radix` neighbouring transforms of `span` points into one. */
MCU_FFT_INLINE void mcu_fft_stage(mcu_bin *points, int32_t count, int radix, int32_t span,
                                  const int32_t *twiddles)
{
    for (mcu_bin *group = points; group != points + count; group += radix * span) {
        const int32_t *twiddle = twiddles;
        for (mcu_bin *at = group; at != group + span; ++at, twiddle += 2 * (radix - 1)) {
            switch (radix) {
            case 2: mcu_butterfly2(at, span, twiddle); break;
            case 3: mcu_butterfly3(at, span, twiddle); break;
            case 4: mcu_butterfly4(at, span, twiddle); break;
            default: mcu_butterfly5(at, span, twiddle); break;
            }
        }
    }
}

MCU_FFT_INLINE void mcu_store_bin(mcu_bin *bin, int32_t re, int32_t im, int as_power)
{
    if (as_power) {
        bin->power = (uint64_t)((int64_t)re * re + (int64_t)im * im);
    } else {
        bin->value = mcu_pair(re, im);
    }
}

/* Turns `count + 1` points of the pairs' transform into bins over 2^shift, or into their powers.
 * Given the conjugates of the bins, the same step leads back. */
MCU_FFT_INLINE void mcu_fft_split(mcu_bin *points, int32_t count, int shift,
                                  const int32_t *twiddle, int as_power)
{
    for (mcu_bin *low = points, *high = points + count; low <= high; ++low, --high, twiddle += 2) {
        const mcu_complex first = low->value, mirrored = mcu_pair(high->value.re, -high->value.im);
        const mcu_complex even = mcu_shifted(mcu_plus(first, mirrored), shift + 1);
        const mcu_complex odd = mcu_rotated(mcu_minus(first, mirrored), twiddle);
        mcu_store_bin(low, even.re + odd.re, even.im + odd.im, as_power);
        mcu_store_bin(high, even.re - odd.re, odd.im - even.im, as_power);
    }
}

#endif
