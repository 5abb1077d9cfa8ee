// In place, for every query and key head: head = rope(rms(head) * weight).
//
// qkv: [tokens, q_width + k_width + ...] of T. weights: [2, head_dim] FP32, for q and k.
// rope: [tokens, head_dim / 2, 2] FP32, cos and sin.
// RoPE pairs neighbours or, if `half_split`, value i with value i + head_dim / 2.
// head_dim is a power of two from 16 to 256. Each row has `row_blocks` neighbouring blocks. A thread takes the same
// fragment of ITERATIONS heads, so that it loads RoPE's table once.
#include "primitives/rope.cuh"

using T = ELEMENT;

extern "C" __global__ void qk_norm_rope(T* qkv, i64 stride, const float* weights, const float* rope, int q_width,
                                        int k_width, int head_dim, float eps, int half_split, u32 row_blocks) {
    const u32 row = blockIdx.x / row_blocks, part = blockIdx.x % row_blocks;
    const auto column = [&](int it) -> int { return 8 * ((part * ITERATIONS + it) * blockDim.x + threadIdx.x); };
    const int within = column(0) & head_dim - 1, lanes = head_dim / 8, end = q_width + k_width;
    qkv += row * stride, rope += i64(row) * head_dim;
    await_previous_kernel();

    // Lanes past the row's end do not return, since the shuffles need the whole warp.
    Packed<T> runs[ITERATIONS] = {};
    UNROLL for (int it = 0; it < ITERATIONS; ++it)
        if (column(it) < end) runs[it] = load_packed(qkv + column(it));
    rope += half_split ? 2 * within & head_dim - 1 : within;
    const Fragment mine[2] = {load(rope), half_split ? load(rope + 8) : Fragment{}};
    UNROLL for (int it = 0; it < ITERATIONS; ++it) {
        const Fragment weight = load(weights + (column(it) >= q_width) * head_dim + within);
        Fragment x = runs[it].unpack();
        x = normalise_head(x, weight, lane_sum(sum_of_squares(x), lanes) / (8 * lanes) + eps);
        if (half_split) {
            const float sign = within < head_dim / 2 ? -1 : 1;
            UNROLL for (int i = 0; i < 8; ++i)
                x[i] = x[i] * mine[i / 4][i % 4 * 2] + sign * exchange(x[i], lanes / 2) * mine[i / 4][i % 4 * 2 + 1];
        } else {
            x = apply_rope(x, mine[0]);
        }
        if (column(it) < end) store(qkv + column(it), x);
    }
}
