// codes[row, i] = round(levels[value] * scale of its group), within INT8. See zimage/formats/low_bits.py.
//
// A row of `data` has each value's LOW_BITS, and then its HIGH_BITS, and is aligned to 8 bytes. A thread takes RUN
// values, which share a scale. Scales are E4M3 or FP32, by `scale_bytes`.
#include "quant/codes.cuh"

constexpr int LEVELS = 1 << LOW_BITS + HIGH_BITS;
static_assert(RUN == 16 && LEVELS <= THREADS, "a run's bits of one plane are one load");

template <int BITS>
DEVICE u64 load_plane(const u8* plane, int first) {
    if (BITS == 4) return reinterpret_cast<const u64*>(plane)[first / RUN];
    if (BITS == 2) return reinterpret_cast<const u32*>(plane)[first / RUN];
    return BITS ? reinterpret_cast<const unsigned short*>(plane)[first / RUN] : 0;
}

extern "C" __global__ void __launch_bounds__(THREADS)
unpack_low_bits(const u8* data, const float* levels, const u8* scales, int scale_bytes, int groups, u8* codes,
                int width) {
    __shared__ float table[LEVELS];
    const i64 row = blockIdx.x;
    const int first = (blockIdx.y * THREADS + threadIdx.x) * RUN, within = min(first, width - RUN);
    await_previous_kernel();
    data += row * (width / 8 * (LOW_BITS + HIGH_BITS));
    const u64 low = load_plane<LOW_BITS>(data, within);
    const u64 high = load_plane<HIGH_BITS>(data + width / 8 * LOW_BITS, within);
    const i64 group = row * groups + within / (width / groups);
    const float scale =
        scale_bytes == 1 ? fp8::decode_one(scales[group]) : reinterpret_cast<const float*>(scales)[group];
    if (threadIdx.x < LEVELS) table[threadIdx.x] = levels[threadIdx.x];
    __syncthreads();  // The levels are there.

    Packed<u8, RUN> run;
    UNROLL for (int word = 0; word < RUN / 4; ++word) {
        Quad values;
        UNROLL for (int i = 0, at = 4 * word; i < 4; ++i, ++at) {
            const u32 low_bits = low >> at * LOW_BITS & (1 << LOW_BITS) - 1;
            const u32 high_bits = high >> at * HIGH_BITS & (1 << HIGH_BITS) - 1;
            values[i] = __fmul_rn(table[low_bits | high_bits << LOW_BITS], scale);
        }
        run.words[word] = int8::encode(values);
    }
    if (first < width) store(codes + row * width + first, run);
}
