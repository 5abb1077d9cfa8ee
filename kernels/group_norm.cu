// GroupNorm, with or without SiLU, of one channels-last picture, in three launches with a fixed order of summation.
//
// x, y: [pixels, channels] of T, dense, with channels a multiple of 8 up to N * THREADS.
// weight, bias: [channels] FP32. A thread always has the same N channels, and a block takes runs of pixels.
#include "primitives/activations.cuh"

using T = ELEMENT;

constexpr int N = 16 / sizeof(T);
using Run = Values<N>;

struct Walk {
    int channel, rows;
    i64 first, step, end;

    DEVICE Walk(i64 pixels, int channels) {
        const int lanes = channels / N, row = threadIdx.x / lanes;
        channel = threadIdx.x % lanes * N;
        rows = THREADS / lanes;
        end = pixels * channels;
        step = i64(rows) * channels;
        first = row < rows ? blockIdx.x * step * IN_FLIGHT + row * channels + channel : end;
    }

    // Calls visit(index, run) for each of this thread's runs.
    template <typename Visit>
    DEVICE void over(const T* x, Visit visit) const {
        for (i64 at = first; at < end; at += gridDim.x * step * IN_FLIGHT) {
            Packed<T, N> values[IN_FLIGHT];
            UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
                if (at + i * step < end) values[i] = load_packed<N>(x + at + i * step);
            UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
                if (at + i * step < end) visit(at + i * step, values[i].unpack());
        }
    }
};

// partials: [groups, blocks], each a sum and a sum of squares.
extern "C" __global__ void __launch_bounds__(THREADS)
group_sums(const T* x, double2* partials, i64 pixels, int channels, int groups) {
    __shared__ float2 moments[THREADS * N];
    const Walk walk(pixels, channels);
    await_previous_kernel();

    Run sums = {}, squares = {};
    walk.over(x, [&](i64, const Run& value) {
        UNROLL for (int i = 0; i < N; ++i) sums[i] += value[i], squares[i] += value[i] * value[i];
    });
    UNROLL for (int i = 0; i < N; ++i) moments[N * threadIdx.x + i] = {sums[i], squares[i]};
    __syncthreads();  // `moments` is now [rows, channels].

    const int width = channels / groups;
    for (int group = threadIdx.x; group < groups; group += THREADS) {
        double2 total = {};
        for (int row = 0; row < walk.rows; ++row)
            for (int channel = group * width; channel < (group + 1) * width; ++channel)
                total.x += moments[row * channels + channel].x, total.y += moments[row * channels + channel].y;
        partials[group * gridDim.x + blockIdx.x] = total;
    }
}

// One warp takes each group. affine: [2, channels], such that the norm of x is x * affine[0] + affine[1].
extern "C" __global__ void group_affine(const double2* partials, int blocks, const float* weight, const float* bias,
                                        float* affine, i64 pixels, int channels, float eps) {
    const int group = blockIdx.x, width = channels / gridDim.x;
    await_previous_kernel();
    double sum = 0, squares = 0;
    for (int block = threadIdx.x; block < blocks; block += 32)
        sum += partials[group * blocks + block].x, squares += partials[group * blocks + block].y;
    const double mean = lane_sum(sum) / (pixels * width);
    const double variance = lane_sum(squares) / (pixels * width) - mean * mean;
    const float inverse_deviation = rsqrtf(float(variance < 0 ? 0 : variance) + eps);
    for (int channel = group * width + threadIdx.x; channel < (group + 1) * width; channel += 32) {
        const float factor = weight[channel] * inverse_deviation;
        affine[channel] = factor;
        affine[channels + channel] = bias[channel] - float(mean) * factor;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
group_apply(const T* x, const float* affine, T* y, i64 pixels, int channels, int activate) {
    const Walk walk(pixels, channels);
    await_previous_kernel();
    const Run factor = load_packed<N>(affine + walk.channel).unpack();
    const Run shift = load_packed<N>(affine + channels + walk.channel).unpack();
    walk.over(x, [&](i64 at, Run value) {
        UNROLL for (int i = 0; i < N; ++i) {
            value[i] = value[i] * factor[i] + shift[i];
            if (activate) value[i] = silu(value[i]);
        }
        store_global(y + at, Packed<T, N>::of(value));
    });
}
