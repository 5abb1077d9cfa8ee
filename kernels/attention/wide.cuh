// out = softmax(q * k^T / sqrt(512)) * v for the VAE's one head of 512, unmasked: what its two kernels share.
//
// q, k, v: [tokens, 512] of OPERAND with 16-byte aligned rows; out is dense. A block has 64 queries. Their sums alone
// take half of a multiprocessor's registers, so two warps share each 16 queries, and take half of the channels each.
#pragma once
#include "attention/softmax.cuh"
#include "primitives/shared.cuh"

constexpr int DIM = 512, HALF = DIM / 2;
constexpr float LOG2_SCALE = LOG2_E / 22.627416997969522f;  // sqrt(DIM)
static_assert(QUERIES == 64, "four warps of 16 queries cover a block's");

// Returns the first of this thread's two queries. The second is 8 later.
DEVICE int my_query() { return blockIdx.x * QUERIES + accumulator_row(); }

// Loads the warp's queries as the tensor cores' first operand, 16 channels in each four registers.
template <int STEPS>
DEVICE void load_queries(u32 (&to)[STEPS][4], const Operand* q, i64 stride, int tokens) {
    UNROLL for (int row = 0; row < 2; ++row) {
        const Operand* from = q + min(my_query() + 8 * row, tokens - 1) * stride + threadIdx.x % 4 * 2;
        UNROLL for (int i = 0; i < 2 * STEPS; ++i) to[i / 2][i % 2 * 2 + row] = load_packed<2>(from + 8 * i).words[0];
    }
}

DEVICE void scale_rows(float (&o)[HALF / 2], const float (&factors)[2]) {
    UNROLL for (int i = 0; i < HALF / 2; ++i) o[i] *= factors[i / 2 % 2];
}

// This happens once after thousands of keys, so the stores need not be whole lines.
DEVICE void write_half(const float (&o)[HALF / 2], Operand* out, int tokens) {
    UNROLL for (int row = 0; row < 2; ++row) {
        const int query = my_query() + 8 * row;
        if (query >= tokens) return;
        Operand* to = out + i64(query) * DIM + threadIdx.x % 4 * 2;
        UNROLL for (int i = 0; i < HALF / 8; ++i)
            store(to + 8 * i, Packed<Operand, 2>::of({o[4 * i + 2 * row], o[4 * i + 2 * row + 1]}));
    }
}
