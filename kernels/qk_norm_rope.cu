// In place, for every query and key head: head = rope(rms(head) * weight).
//
// qkv: [tokens, q_width + k_width + ...] of T. weights: [2, head_dim] FP32, for q and k.
// turns: [tokens, head_dim / 2, 2] FP32, cos and sin.
// RoPE pairs neighbours or, if `half_split`, value i with value i + head_dim / 2.
// head_dim is a power of two from 16 to 256. A row has `row_blocks` neighbouring blocks. A thread takes the same
// fragment of TURNS heads, so that it loads the turns once.
#include "primitives/rope.cuh"

using T = ELEMENT;

constexpr int TURNS = 3;

extern "C" __global__ void qk_norm_rope(T* qkv, i64 stride, const float* weights, const float* turns, int q_width,
                                        int k_width, int head_dim, float eps, int half_split, u32 row_blocks) {
    const u32 row = blockIdx.x / row_blocks, part = blockIdx.x % row_blocks;
    const auto column = [&](int turn) -> int { return 8 * ((part * TURNS + turn) * blockDim.x + threadIdx.x); };
    const int within = column(0) & head_dim - 1, lanes = head_dim / 8, end = q_width + k_width;
    qkv += row * stride, turns += i64(row) * head_dim;
    await_previous_kernel();

    // Lanes past the end stay for the shuffles.
    Packed<T> runs[TURNS] = {};
    UNROLL for (int turn = 0; turn < TURNS; ++turn)
        if (column(turn) < end) runs[turn] = load_packed(qkv + column(turn));
    turns += half_split ? 2 * within & head_dim - 1 : within;
    const Fragment mine[2] = {load(turns), half_split ? load(turns + 8) : Fragment{}};
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        const Fragment weight = load(weights + (column(turn) >= q_width) * head_dim + within);
        Fragment x = normalise_head(runs[turn].unpack(), weight, lanes, eps);
        if (half_split) {
            const float sign = within < head_dim / 2 ? -1 : 1;
            UNROLL for (int i = 0; i < 8; ++i)
                x[i] = x[i] * mine[i / 4][i % 4 * 2] + sign * exchange(x[i], lanes / 2) * mine[i / 4][i % 4 * 2 + 1];
        } else {
            x = turn_neighbours(x, mine[0]);
        }
        if (column(turn) < end) store(qkv + column(turn), x);
    }
}
