// Converts a dense, aligned tensor of ELEMENT to codes of CODE (int8 or fp8) and back. Each channel has an FP32 scale:
// scale = the channel's largest size / CODE::LARGEST, and code = x / scale.
//
// Channels that are short runs are quantised in one pass. Any others take `find_peaks`, then `apply_scales`.
// SPREAD says how the channels lie: see Spread. A thread takes ITERATIONS runs; those past the end read the last one.
#include "quant/codes.cuh"

static_assert(ITERATIONS == 4, "quantize takes the peak of four runs");

enum Spread {
    SHARED,  // Eight neighbours share a channel.
    COLUMNS,  // Eight neighbours are eight neighbouring channels.
    RAGGED,  // Neither is true, so a run is a single value.
};
constexpr int READ_RUN = SPREAD == RAGGED ? 1 : 8, WRITE_RUN = SPREAD == RAGGED ? 1 : 16 / sizeof(ELEMENT);

// The tensor as [outer, count, inner].
struct Channels {
    i64 values;
    Divisor inner, count;

    DEVICE i64 of(i64 at) const {
        if (SPREAD != COLUMNS) at = inner.quotient(at);
        return count.take_remainder(at);
    }
    template <int N>
    DEVICE i64 place(int it) const { return min(N * item<ITERATIONS>(it), values - N); }
};

template <int N>
DEVICE Packed<u8, N> encode(const Values<N>& x, float scale) {
    const Units units(scale);
    const auto codes = encode_all<CODE>(x, [&](float value) { return units.of(value); });
    return scale == 0 ? Packed<u8, N>{} : codes;
}

// Quantises channels of `size` values, which is a multiple of 8.
// With BY_BLOCK, each block takes one channel of up to 8 * ITERATIONS * blockDim.x values.
// Otherwise `size` is a power of two up to 256, and neighbouring lanes share a channel.
template <bool BY_BLOCK>
DEVICE void quantize(const ELEMENT* x, u8* codes, float* scales, i64 values, int size, Alarm alarm) {
    __shared__ u32 warp_peaks[32];
    const i64 first = i64(blockIdx.x) * (BY_BLOCK ? size : 8 * ITERATIONS * blockDim.x);
    const int count = BY_BLOCK ? size : min(values - first, i64(8 * ITERATIONS * blockDim.x));
    const auto place = [&](int it) -> int { return 8 * (it * blockDim.x + threadIdx.x); };
    await_previous_kernel();

    Packed<ELEMENT> runs[ITERATIONS];
    u32 peaks[ITERATIONS];
    UNROLL for (int it = 0; it < ITERATIONS; ++it) runs[it] = load_packed(x + first + min(place(it), count - 8));
    UNROLL for (int it = 0; it < ITERATIONS; ++it) peaks[it] = peak_bits(runs[it]);
    if (BY_BLOCK) {
        const u32 peak = block_max(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])), warp_peaks);
        UNROLL for (u32& each : peaks) each = peak;
    } else {
        UNROLL for (u32& peak : peaks) peak = lane_max(peak, size / 8);
    }
    scales += BY_BLOCK ? blockIdx.x : first >> __popc(size - 1);
    UNROLL for (int it = 0; it < ITERATIONS; ++it) {
        const float scale = __uint_as_float(peaks[it]) / CODE::LARGEST;
        const auto run = encode(runs[it].unpack(), scale);
        if (place(it) < count) store(codes + first + place(it), run);
        if (place(it) < count && !(BY_BLOCK ? place(it) : place(it) & size - 1)) {
            scales[place(it) >> __popc(size - 1)] = scale;
            if (peaks[it] >= INFINITY_BITS) alarm.raise();
        }
    }
}

extern "C" __global__ void __launch_bounds__(1024)
quantize_rows(const ELEMENT* x, u8* codes, float* scales, i64 values, int size, Alarm alarm) {
    if (SPREAD == SHARED) quantize<true>(x, codes, scales, values, size, alarm);
}

extern "C" __global__ void
quantize_groups(const ELEMENT* x, u8* codes, float* scales, i64 values, int size, Alarm alarm) {
    if (SPREAD == SHARED) quantize<false>(x, codes, scales, values, size, alarm);
}

// peaks: [channels], which must start as zeros. A thread's runs lie `step` values apart, and the launcher chooses
// `step` so that they all belong to the same channels.
extern "C" __global__ void find_peaks(const ELEMENT* x, u32* peaks, const Channels channels, i64 step, Alarm alarm) {
    constexpr int N = READ_RUN, IN_FLIGHT = 16 / sizeof(ELEMENT);
    const i64 first = min(N * item(), step - N);
    await_previous_kernel();

    u32 mine[N] = {}, peak = 0;
    for (i64 at = first; at < channels.values; at += IN_FLIGHT * step) {
        Packed<ELEMENT, N> runs[IN_FLIGHT] = {};
        UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
            if (at + i * step < channels.values) runs[i] = load_packed<N>(x + at + i * step);
        UNROLL for (const auto& run : runs) {
            const Values<N> values = run.unpack();
            if (SPREAD != COLUMNS) mine[0] = max(mine[0], peak_bits(run));
            else UNROLL for (int i = 0; i < N; ++i) mine[i] = max(mine[i], size_bits(values[i]));
        }
    }
    UNROLL for (u32 each : mine) peak = max(peak, each);
    if (peak >= INFINITY_BITS) alarm.raise();

    const i64 channel = channels.of(first);
    if (SPREAD == COLUMNS) {
        UNROLL for (int i = 0; i < N; ++i) atomicMax(peaks + channel + i, mine[i]);
    } else if (__any_sync(0xffffffff, channel != __shfl_sync(0xffffffff, channel, 0))) {
        atomicMax(peaks + channel, peak);
    } else {
        peak = lane_max(peak);
        if (threadIdx.x % 32 == 0) atomicMax(peaks + channel, peak);
    }
}

// With COLUMNS, a thread takes the same run of ITERATIONS rows, so that it inverts each scale once.
extern "C" __global__ void apply_scales(const ELEMENT* x, const float* scales, u8* codes, const Channels channels) {
    constexpr int N = READ_RUN;
    i64 rows = N * item();
    const i64 column = channels.count.take_remainder(rows);
    const auto place = [&](int it) {
        return SPREAD == COLUMNS ? (rows * ITERATIONS + it) * channels.count.divisor + column
                                 : N * item<ITERATIONS>(it);
    };
    await_previous_kernel();
    Packed<ELEMENT, N> runs[ITERATIONS];
    UNROLL for (int it = 0; it < ITERATIONS; ++it) runs[it] = load_packed<N>(x + min(place(it), channels.values - N));
    Values<N> values[ITERATIONS];
    UNROLL for (int it = 0; it < ITERATIONS; ++it) values[it] = runs[it].unpack();
    if (SPREAD == COLUMNS) {
        const Values<N> mine = load_packed<N>(scales + column).unpack();
        UNROLL for (int i = 0; i < N; ++i) {
            const Units units(mine[i]);
            UNROLL for (int it = 0; it < ITERATIONS; ++it) values[it][i] = mine[i] == 0 ? 0 : units.of(values[it][i]);
        }
    }
    UNROLL for (int it = 0; it < ITERATIONS; ++it) {
        const auto run = SPREAD == COLUMNS ? encode_all<CODE>(values[it], [](float unit) { return unit; })
                                           : encode(values[it], scales[channels.of(place(it))]);
        if (place(it) < channels.values) store(codes + place(it), run);
    }
}

extern "C" __global__ void dequantize(const u8* codes, const float* scales, ELEMENT* x, const Channels channels) {
    constexpr int N = WRITE_RUN, SCALES = SPREAD == COLUMNS ? N : 1;
    await_previous_kernel();
    Packed<u8, N> runs[ITERATIONS];
    Values<SCALES> mine[ITERATIONS];
    UNROLL for (int it = 0; it < ITERATIONS; ++it) {
        runs[it] = load_packed<N>(codes + channels.place<N>(it));
        mine[it] = load_packed<SCALES>(scales + channels.of(channels.place<N>(it))).unpack();
    }
    UNROLL for (int it = 0; it < ITERATIONS; ++it) {
        Values<N> values = join_quads<N>([&](int i) { return CODE::decode(runs[it].words[i / 4]); });
        UNROLL for (int i = 0; i < N; ++i) values[i] *= mine[it][i % SCALES];
        if (N * item<ITERATIONS>(it) < channels.values)
            store(x + N * item<ITERATIONS>(it), pack_finite<ELEMENT>(values));
    }
}
