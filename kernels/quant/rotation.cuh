// One block's row of a 16-bit type becomes codes of CODE (int8 or fp8) and one scale, after each GROUP of values is
// multiplied by ComfyUI's Hadamard matrix. GROUP is a power of 4 up to 256. BF16 needs SM80.
//
// The matrix has a factor for each base-4 digit of an index: 1/2, or -1/2 where the row's and the column's digits
// differ in both bits. So a warp's 256 values, as a 16x16 matrix X, become H X H, which the tensor cores do with no
// shuffle: a fragment is an mma operand as it lies, and each product's result is the next one's operand, transposed.
// The first product's result is rounded to that type, which adds a few hundredths to the variance of INT8's own error.
#pragma once
#include "primitives/mma.cuh"
#include "primitives/row.cuh"
#include "quant/codes.cuh"

// Returns which of a warp's 32 fragments a lane must hold, so that the bits of each digit fall on one side of X.
DEVICE int rotation_place() { return threadIdx.x & 24 | threadIdx.x >> 2 & 1 | (threadIdx.x & 3) << 1; }

// One side of X has a digit in bits 0 and 3 of its index, and one in bits 1 and 2. Digits above GROUP stay unmixed.
template <typename T>
struct Side {
    u32 matrix[4];

    DEVICE Side(bool mixes_outer, bool mixes_inner) {
        const auto factor = [](int differing, int both, bool mixes) {
            return mixes ? ((differing & both) == both ? -0.5f : 0.5f) : float((differing & both) == 0);
        };
        const int lanes = threadIdx.x % 32 / 4 ^ threadIdx.x % 4 * 2;
        const auto entry = [&](int rest) {
            return factor(lanes ^ rest, 9, mixes_outer) * factor(lanes, 6, mixes_inner);
        };
        matrix[0] = matrix[3] = T::pack(entry(0), entry(1));
        matrix[1] = matrix[2] = T::pack(entry(8), entry(9));
    }
    DEVICE Fragment times_transposed(const Packed<T>& x) const {
        float low[4] = {}, high[4] = {};
        mma<T>(low, matrix, x.words[0], x.words[1]);
        mma<T>(high, matrix, x.words[2], x.words[3]);
        return {low[0], low[1], high[0], high[1], low[2], low[3], high[2], high[3]};
    }
};

// `mine` must have been made with rotation_place(). Every thread calls this.
template <typename Share, typename T>
DEVICE void rotate_and_quantize(const Share& mine, const Packed<T> (&x)[Share::RUNS], u8* codes, float* scale) {
    __shared__ u32 partials[32];
    const Side<T> first(GROUP >= 4, GROUP >= 64), second(GROUP >= 16, GROUP >= 256);
    Fragment rotated[Share::RUNS];
    float size = 0, zero = 0;  // `zero` becomes NaN if a value is not finite, since the products spread it.
    FOR_EACH_RUN(mine) {
        rotated[run] = second.times_transposed(Packed<T>::of(first.times_transposed(x[run])));
        UNROLL for (float value : rotated[run].values) size = fmaxf(size, fabsf(value));
        zero = fmaf(rotated[run][0], 0, zero);
    }
    const float peak = __uint_as_float(block_max(size_bits(size + zero), partials));
    if (threadIdx.x == 0) *scale = peak / CODE::LARGEST;
    const float inverse = fminf(CODE::LARGEST / peak, LARGEST_FINITE<float>);
    FOR_EACH_RUN(mine) {
        if constexpr (IS_SAME<CODE, int8>) mine.write(codes, run, int8::encode_scaled(rotated[run], inverse));
        else mine.write(codes, run, encode_all<CODE>(rotated[run], [&](float value) { return value * inverse; }));
    }
}
