// Quantises keys and values into the tiles of int8.cuh. One kernel finds each head's statistics, and one makes tiles.
//
// k, v: [tokens, heads * 128] with 16-byte aligned rows.
// The keys' mean is subtracted, which does not change the softmax. It is taken over MEAN_SAMPLES evenly spaced keys.
// Tokens past the end repeat the last one, so that they change no scale and no maximum.
#include "attention/int8.cuh"

static_assert(THREADS == 256 && MEAN_SAMPLES == 64, "a warp takes 16 keys, or 16 channels of the values");

// Each of PARTS blocks finds the range of its share of the values. The lowest is negated, so that both are maxima.
struct Statistics {
    float extremes[PARTS][2][HEAD_DIM], rotated_mean[HEAD_DIM];
};
static_assert(sizeof(Statistics) == STATISTICS_BYTES, "the launcher allocates the statistics");

DEVICE void find_mean(const T* k, i64 stride, int tokens, float* mean) {
    __shared__ __align__(16) float sums[MEAN_SAMPLES / 2][HEAD_DIM];
    if (threadIdx.x < 2 * MEAN_SAMPLES) {
        const auto sample = [&](int n) { return k + i64(threadIdx.x / 4 * 2 + n) * tokens / MEAN_SAMPLES * stride; };
        const Heads heads(sample(0), sample(1));
        UNROLL for (int i = 0; i < 32; ++i)
            sums[threadIdx.x / 4][first_channel(i / 8) + i % 8] = heads.x[0][i] + heads.x[1][i];
    }
    __syncthreads();  // The sums of each two samples are there.
    if (threadIdx.x >= HEAD_DIM) return;
    float total = 0;
    UNROLL for (const auto& sum : sums) total += sum[threadIdx.x];
    mean[threadIdx.x] = total / MEAN_SAMPLES;
}

DEVICE void find_extremes(const T* v, i64 stride, int tokens, float* extremes) {
    constexpr int AT_ONCE = 11;
    __shared__ __align__(16) float partial[THREADS / 16][2 * HEAD_DIM];
    const float infinity = __uint_as_float(0x7f800000);
    Fragment below, above;
    UNROLL for (int i = 0; i < 8; ++i) below[i] = above[i] = -infinity;
    v += threadIdx.x % 16 * 8;
    for (int first = 16 * blockIdx.x + threadIdx.x / 16; first < tokens; first += AT_ONCE * 16 * PARTS) {
        Packed<T> runs[AT_ONCE];
        UNROLL for (int n = 0; n < AT_ONCE; ++n)
            runs[n] = load_packed(v + min(first + n * 16 * PARTS, tokens - 1) * stride);
        UNROLL for (const auto& run : runs)
            UNROLL for (int i = 0; i < 8; ++i) {
                below[i] = fmaxf(below[i], -run.unpack()[i]);
                above[i] = fmaxf(above[i], fminf(run.unpack()[i], infinity));  // NaN becomes infinity, which survives.
            }
    }
    store(partial[threadIdx.x / 16] + threadIdx.x % 16 * 8, below);
    store(partial[threadIdx.x / 16] + HEAD_DIM + threadIdx.x % 16 * 8, above);
    __syncthreads();  // Every thread's extremes are there.
    float extreme = -infinity;
    UNROLL for (const auto& each : partial) extreme = fmaxf(extreme, each[threadIdx.x]);
    extremes[threadIdx.x] = extreme;
}

extern "C" __global__ void __launch_bounds__(THREADS)
attention_statistics(const T* k, i64 k_stride, const T* v, i64 v_stride, Statistics* statistics, int tokens) {
    const int head = blockIdx.y;
    await_previous_kernel();
    if (blockIdx.x == PARTS) find_mean(k + head * HEAD_DIM, k_stride, tokens, statistics[head].rotated_mean);
    else find_extremes(v + head * HEAD_DIM, v_stride, tokens, statistics[head].extremes[blockIdx.x][0]);
}

DEVICE void quantize_keys(const T* k, i64 stride, int tokens, int first, const float* mean, u8* codes, float* scales) {
    __shared__ u32 peaks[THREADS / 32][4];
    const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, group = quad / 2;
    const int first_key = first + 16 * warp + 4 * group + quad % 2;
    const auto key = [&](int n) { return k + min(first_key + 2 * n, tokens - 1) * stride; };
    Heads heads(key(0), key(1));
    UNROLL for (int run = 0; run < 4; ++run) {
        const Fragment centre = load(mean + first_channel(run));
        UNROLL for (auto& head : heads.x) UNROLL for (int i = 0; i < 8; ++i) head[8 * run + i] -= centre[i];
    }
    u32 peak = lane_max(max(heads.peak(0), heads.peak(1)), 8);
    if (threadIdx.x % 8 == 0) peaks[warp][group] = peak;
    __syncthreads();  // Every warp's peaks are there.
    UNROLL for (const auto& of_warp : peaks) peak = max(peak, of_warp[group]);
    if (warp == 0 && threadIdx.x % 8 == 0) scales[group] = __uint_as_float(peak) / int8::LARGEST;
    UNROLL for (int n = 0; n < 2; ++n) heads.write_codes(n, codes, 16 * warp + 8 * n + quad, __uint_as_float(peak));
}

// A thread takes eight channels of eight keys, and writes them transposed. A warp reads whole lines of 128 bytes, and
// writes whole sectors of 32.
DEVICE void quantize_values(const T* v, i64 stride, int tokens, int first, const Statistics& statistics, u8* codes,
                            float* lowest, float* steps) {
    __shared__ float2 scaling[HEAD_DIM];
    const int key = (threadIdx.x / 64 * 4 + threadIdx.x % 4) * 8, channel = threadIdx.x / 4 % 16 * 8;
    Packed<T> values[8];
    UNROLL for (int i = 0; i < 8; ++i) values[i] = load_packed(v + min(first + key + i, tokens - 1) * stride + channel);
    if (threadIdx.x < HEAD_DIM) {
        float below = statistics.extremes[0][0][threadIdx.x], above = statistics.extremes[0][1][threadIdx.x];
        UNROLL for (const auto& part : statistics.extremes)
            below = fmaxf(below, part[0][threadIdx.x]), above = fmaxf(above, part[1][threadIdx.x]);
        const float step = (above + below) / 255;
        scaling[threadIdx.x] = {below, fminf(1 / step, LARGEST_FINITE<float>)};
        if (first == 0) lowest[threadIdx.x] = -below, steps[threadIdx.x] = step;
    }
    __syncthreads();  // Every channel's scaling is there.
    UNROLL for (int i = 0; i < 8; ++i) {
        Fragment column;
        UNROLL for (int j = 0; j < 8; ++j) column[j] = values[j].unpack()[i];
        const float2 own = scaling[channel + i];
        const int row = channel / 32 * 32 + i / 2 * 8 + channel / 8 % 4 * 2 + i % 2;
        store(codes + swizzled(row, key),
              to_bytes(column, [&](float value) { return __float_as_uint(fmaf(value + own.x, own.y, ROUNDER)); }));
    }
}

// A block makes one tile's keys, or its values. The values come first, while L2 still has them.
extern "C" __global__ void __launch_bounds__(THREADS, __CUDA_ARCH__ < 10 * FIRST_SHORT_SM ? 3 : 2)
attention_tiles(const T* k, i64 k_stride, const T* v, i64 v_stride, const Statistics* statistics, Quantized quantized,
                int tokens) {
    const int heads = gridDim.y / 2, head = blockIdx.y % heads, first = blockIdx.x * KEYS, column = head * HEAD_DIM;
    const int tile = head * gridDim.x + blockIdx.x;
    await_previous_kernel();
    if (blockIdx.y < heads)
        quantize_values(v + column, v_stride, tokens, first, statistics[head], quantized.tiles[tile].values,
                        quantized.lowest + column, quantized.steps + column);
    else
        quantize_keys(k + column, k_stride, tokens, first, statistics[head].rotated_mean, quantized.tiles[tile].keys,
                      quantized.key_scales + 4 * tile);
}
