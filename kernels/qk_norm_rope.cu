// In place, for every query and key head: head = rope(rms(head) * weight).
//
// qkv: [tokens, q_width + k_width + ...] of T. weights: [2, head_dim] FP32, for q and k.
// turns: [tokens, head_dim / 2, 2] FP32, cos and sin.
// RoPE pairs neighbours or, if `half_split`, value i with value i + head_dim / 2.
// head_dim is a power of two from 16 to 256. One thread a fragment: a row a block in x, its columns in y.
#include "primitives/rope.cuh"

using T = ELEMENT;

extern "C" __global__ void qk_norm_rope(T* qkv, i64 stride, const float* weights, const float* turns, int q_width,
                                        int k_width, int head_dim, float eps, int half_split) {
    const i64 row = blockIdx.x;
    const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    const int within = column % head_dim, lanes = head_dim / 8;
    // Lanes past the end stay for the shuffles.
    const bool live = column < q_width + k_width;
    await_previous_kernel();

    Fragment x = live ? load(qkv + row * stride + column) : Fragment{};
    x = normalise_head(x, load(weights + (column >= q_width) * head_dim + within), lanes, eps);
    turns += row * head_dim;
    if (half_split) {
        const float sign = within < head_dim / 2 ? -1 : 1;
        const Fragment mine[2] = {load(turns + 2 * within % head_dim), load(turns + 2 * within % head_dim + 8)};
        UNROLL for (int i = 0; i < 8; ++i)
            x[i] = x[i] * mine[i / 4][i % 4 * 2] + sign * exchange(x[i], lanes / 2) * mine[i / 4][i % 4 * 2 + 1];
    } else {
        x = turn_neighbours(x, load(turns + within));
    }
    if (live) store(qkv + row * stride + column, x);
}
