// Keys and values to the tiles of int8.cuh, in one pass. A block makes one tile's keys, or its values.
//
// k, v: [tokens, heads * 128] with 16-byte aligned rows. tiles: [heads, tiles of a head].
// Keys are first centred, which softmax ignores. The mean of MEAN_SAMPLES evenly spaced ones is close enough for that,
// and needs no pass of its own. Tokens past the end repeat the last one, so that they change no scale and no maximum.
#include "attention/int8.cuh"

static_assert(THREADS == 256 && MEAN_SAMPLES % 16 == 0, "a warp takes 16 keys, or 16 channels of the values");

DEVICE void quantize_keys(const T* k, i64 stride, int tokens, int first, Tile& tile) {
    __shared__ __align__(16) float partial_means[16][HEAD_DIM], mean[HEAD_DIM];
    __shared__ u32 peaks[THREADS / 32][4];
    const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, group = quad / 2;
    const int first_key = first + 16 * warp + 4 * group + quad % 2;
    const auto key = [&](int n) { return k + min(first_key + 2 * n, tokens - 1) * stride; };
    Head heads[2] = {Head(key(0)), Head(key(1))};

    Fragment sum = {};
    UNROLL for (int i = 0; i < MEAN_SAMPLES / 16; ++i)
        sum += load(k + i64(threadIdx.x / 16 + 16 * i) * tokens / MEAN_SAMPLES * stride + threadIdx.x % 16 * 8);
    store(partial_means[threadIdx.x / 16] + threadIdx.x % 16 * 8, sum);
    __syncthreads();  // The partial sums are there.
    if (threadIdx.x < HEAD_DIM) {
        float total = 0;
        UNROLL for (const auto& partial : partial_means) total += partial[threadIdx.x];
        mean[threadIdx.x] = total / MEAN_SAMPLES;
    }
    __syncthreads();  // The mean is there.

    UNROLL for (int run = 0; run < 4; ++run) {
        const Fragment centre = load(mean + Head::channel(run));
        UNROLL for (Head& head : heads) UNROLL for (int i = 0; i < 8; ++i) head.x[8 * run + i] -= centre[i];
    }
    UNROLL for (Head& head : heads) head.rotate();
    u32 peak = lane_max(max(heads[0].peak(), heads[1].peak()), 8);
    if (threadIdx.x % 8 == 0) peaks[warp][group] = peak;
    __syncthreads();  // Every warp's peaks are there.
    UNROLL for (const auto& of_warp : peaks) peak = max(peak, of_warp[group]);
    if (warp == 0 && threadIdx.x % 8 == 0) tile.key_scales[group] = __uint_as_float(peak) / int8::LARGEST;
    UNROLL for (int n = 0; n < 2; ++n) heads[n].write_codes(tile.keys, 16 * warp + 8 * n + quad, __uint_as_float(peak));
}

// A thread takes eight channels of eight keys, and writes them transposed. Sixteen lanes then write a whole row.
DEVICE void quantize_values(const T* v, i64 stride, int tokens, int first, Tile& tile) {
    const int key = threadIdx.x % 16 * 8, channel = threadIdx.x / 16 * 8;
    Fragment values[8];
    UNROLL for (int i = 0; i < 8; ++i) values[i] = load(v + min(first + key + i, tokens - 1) * stride + channel);
    UNROLL for (int i = 0; i < 8; ++i) {
        Fragment column;
        u32 own_peak = 0;
        UNROLL for (int j = 0; j < 8; ++j) {
            column[j] = values[j][i];
            own_peak = max(own_peak, size_bits(column[j]));
        }
        const float peak = __uint_as_float(lane_max(own_peak, 16));
        const int row = channel / 32 * 32 + i / 2 * 8 + channel / 8 % 4 * 2 + i % 2;
        Packed<u8> codes = int8::encode_within(column, peak);
        UNROLL for (u32& word : codes.words) word ^= 0x80808080;
        store(tile.values + swizzled(row, key), codes);
        if (key == 0) tile.value_scales[channel + i] = peak / int8::LARGEST;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
attention_tiles(const T* k, i64 k_stride, const T* v, i64 v_stride, Tile* tiles, int tokens) {
    const int head = blockIdx.y, index = blockIdx.x / 2;
    Tile& tile = tiles[head * (gridDim.x / 2) + index];
    await_previous_kernel();
    if (blockIdx.x % 2) quantize_values(v + head * HEAD_DIM, v_stride, tokens, index * KEYS, tile);
    else quantize_keys(k + head * HEAD_DIM, k_stride, tokens, index * KEYS, tile);
}
