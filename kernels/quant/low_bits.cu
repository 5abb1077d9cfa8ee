// codes[row, i] = round(levels[value] * scale of its group), within INT8. See zimage/formats/low_bits.py.
//
// A row of `data` has the LOW_BITS of all its values, and then their HIGH_BITS, and is aligned to 8 bytes. A thread
// takes RUN values, which share a scale, in each of ROWS rows. With a single row, too few bytes would be in flight.
// Scales are E4M3 if `scale_bytes` is 1, and otherwise FP32.
#include "quant/codes.cuh"

constexpr int LEVELS = 1 << LOW_BITS + HIGH_BITS;
static_assert(RUN == 16 && LEVELS <= THREADS, "a run's bits of one plane are one load");

template <int BITS>
DEVICE u64 load_plane(const u8* plane, int first) {
    if (BITS == 4) return reinterpret_cast<const u64*>(plane)[first / RUN];
    if (BITS == 2) return reinterpret_cast<const u32*>(plane)[first / RUN];
    return BITS ? reinterpret_cast<const unsigned short*>(plane)[first / RUN] : 0;
}

DEVICE Packed<u8, RUN> codes_of(u64 low, u64 high, const float* levels, float scale) {
    Packed<u8, RUN> run;
    UNROLL for (int word = 0; word < RUN / 4; ++word) {
        Quad values;
        UNROLL for (int i = 0, at = 4 * word; i < 4; ++i, ++at) {
            const u32 low_bits = low >> at * LOW_BITS & (1 << LOW_BITS) - 1;
            const u32 high_bits = high >> at * HIGH_BITS & (1 << HIGH_BITS) - 1;
            values[i] = __fmul_rn(levels[low_bits | high_bits << LOW_BITS], scale);
        }
        run.words[word] = int8::encode(values);
    }
    return run;
}

extern "C" __global__ void __launch_bounds__(THREADS)
unpack_low_bits(const u8* data, const float* levels, const u8* scales, int scale_bytes, int groups, u8* codes,
                int rows, int width) {
    __shared__ float table[LEVELS];
    const int first_row = blockIdx.x * ROWS, first = (blockIdx.y * THREADS + threadIdx.x) * RUN;
    const int within = min(first, width - RUN), group = within / (width / groups);
    await_previous_kernel();
    u64 low[ROWS], high[ROWS];
    u32 scale[ROWS];
    UNROLL for (int i = 0; i < ROWS; ++i) {
        const i64 row = min(first_row + i, rows - 1), at = row * groups + group;
        const u8* planes = data + row * (width / 8 * (LOW_BITS + HIGH_BITS));
        low[i] = load_plane<LOW_BITS>(planes, within);
        high[i] = load_plane<HIGH_BITS>(planes + width / 8 * LOW_BITS, within);
        scale[i] = scale_bytes == 1 ? scales[at] : reinterpret_cast<const u32*>(scales)[at];
    }
    if (threadIdx.x < LEVELS) table[threadIdx.x] = levels[threadIdx.x];
    __syncthreads();  // The levels are there.

    UNROLL for (int i = 0; i < ROWS; ++i) {
        const float factor = scale_bytes == 1 ? fp8::decode_one(scale[i]) : __uint_as_float(scale[i]);
        if (first < width && first_row + i < rows)
            store_global(codes + i64(first_row + i) * width + first, codes_of(low[i], high[i], table, factor));
    }
}
