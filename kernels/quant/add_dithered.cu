// out = weight + change, rounded to the weight's type, with the bits of zimage/ops/add_dithered.py.
//
// change: [rows, depth] of CHANGE. weight, out: the same of STORED, which is bf16 or f16, or with CODES the codes int8
// or fp8 with a scale for each row. All are dense, and depth is a multiple of 8.
// A block takes one row. It reads it twice: first to find whether the change is faint, and then from the cache.
#include "quant/codes.cuh"

using Element = Choose<CODES, u8, STORED>::Type;

template <typename T>
DEVICE Fragment load_stored(const Element* from) {
    const auto packed = load_packed(from);
    if constexpr (CODES) return join_quads<8>([&](int i) { return T::decode(packed.words[i / 4]); });
    else return packed.unpack();
}

template <typename T>
DEVICE Packed<Element> encode(const Fragment& x) {
    if constexpr (CODES) return encode_all<T>(x, [](float unit) { return unit; });
    else return Packed<T>::of(x);
}

// Returns the distance between neighbouring values of the type at x.
DEVICE float step_at(float x) {
    if (IS_SAME<STORED, int8>) return 1;
    return __fmul_rn(fmaxf(__uint_as_float(__float_as_uint(x) & INFINITY_BITS), SMALLEST_NORMAL), EPSILON);
}

DEVICE float dither(u32 row, u32 column) {
    const float sum = float(row * ROW_STRIDE % PERIOD) / PERIOD + float(column * COLUMN_STRIDE % PERIOD) / PERIOD;
    return sum - truncf(sum) - 0.5f;
}

extern "C" __global__ void __launch_bounds__(THREADS)
add_dithered(const CHANGE* change, const Element* weight, const float* scales, Element* out, float* out_scales,
             int depth, int first_row) {
    __shared__ float partials[2][32];
    __shared__ u32 peaks[32];
    const i64 start = i64(blockIdx.x) * depth;
    change += start, weight += start, out += start;
    await_previous_kernel();

    const float old_scale = CODES ? scales[blockIdx.x] : 1;
    const auto sum = [&](float stored, float added) { return __fmul_rn(stored, old_scale) + added; };
    float change_squares = 0, step_squares = 0;
    u32 peak = 0;
    for (int column = 8 * threadIdx.x; column < depth; column += 8 * THREADS) {
        const Fragment stored = load_stored<STORED>(weight + column), added = load(change + column);
        change_squares += sum_of_squares(added);
        UNROLL for (int i = 0; i < 8; ++i) {
            step_squares += step_at(stored[i]) * step_at(stored[i]);
            peak = max(peak, size_bits(sum(stored[i], added[i])));
        }
    }
    const float change_size = sqrtf(block_sum(change_squares, partials[0]));
    const float step_size = sqrtf(block_sum(step_squares, partials[1])) * fabsf(old_scale);
    const bool is_faint = change_size > 0 && change_size < FAINT_STEPS * step_size;
    float inverse = 1;
    if constexpr (CODES) {
        const float needed = __uint_as_float(block_max(peak, peaks)) / LARGEST_CODE;
        const float scale = __uint_as_float(max(max(size_bits(needed), size_bits(old_scale)), size_bits(0x1p-126f)));
        if (threadIdx.x == 0) out_scales[blockIdx.x] = scale;
        inverse = 1 / scale;
    }

    for (int column = 8 * threadIdx.x; column < depth; column += 8 * THREADS) {
        const Fragment stored = load_stored<STORED>(weight + column), added = load(change + column);
        Fragment units;
        UNROLL for (int i = 0; i < 8; ++i) units[i] = __fmul_rn(sum(stored[i], added[i]), inverse);
        if (is_faint)
            UNROLL for (int i = 0; i < 8; ++i) {
                const float step = step_at(units[i]);
                units[i] = rintf(units[i] / step + dither(first_row + blockIdx.x, column + i)) * step;
            }
        store(out + column, encode<STORED>(units));
    }
}
