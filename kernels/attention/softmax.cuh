// The online softmax of 16-bit attention, on scores that lie as the tensor cores leave them.
//
// A thread has two rows, and each row is spread over four lanes. Of a run of keys, scores[4j + 2h + c] belongs to row h
// and to key 8j + 2 (lane % 4) + c.
#pragma once
#include "attention/work.cuh"
#include "primitives/operands.cuh"

struct Softmax {
    float row_sum[2];  // Each lane sums only its own keys.
    float shift[2];  // It is -log2_scale times the row's maximum score.

    DEVICE void reset() {
        shift[0] = shift[1] = 1e30f;
        row_sum[0] = row_sum[1] = 0;
    }
    // Makes the numerators `p` of the first `keys` of WIDTH keys. If it returns true, which it does for a whole warp,
    // each row's earlier sums must be multiplied by its `rescale`.
    template <int WIDTH>
    DEVICE bool add_run(float* scores, int keys, float log2_scale, u32* p, float (&rescale)[2]) {
        if (keys < WIDTH) {
            keys -= threadIdx.x % 4 * 2;
            UNROLL for (int i = 0; i < WIDTH / 2; ++i)
                if (i / 4 * 8 + i % 2 >= keys) scores[i] = __uint_as_float(0xff800000);
        }
        float highest[2] = {scores[0], scores[2]};
        UNROLL for (int pair = 0; pair < WIDTH / 4; ++pair)
            highest[pair % 2] = fmaxf(highest[pair % 2], fmaxf(scores[2 * pair], scores[2 * pair + 1]));
        const float lag = fmaxf(fmaf(highest[0], log2_scale, shift[0]), fmaf(highest[1], log2_scale, shift[1]));
        const bool rescales = __any_sync(0xffffffff, lag > MAX_LAG);
        rescale[0] = rescale[1] = 1;
        if (rescales)
            UNROLL for (int row = 0; row < 2; ++row) {
                const float of_two = fmaxf(highest[row], exchange(highest[row], 1));
                const float new_shift = fminf(shift[row], -log2_scale * fmaxf(of_two, exchange(of_two, 2)));
                rescale[row] = exp2_approx(new_shift - shift[row]);
                shift[row] = new_shift;
                row_sum[row] *= rescale[row];
            }
        UNROLL for (int pair = 0; pair < WIDTH / 4; ++pair) {
            const float a = exp2_approx(fmaf(scores[2 * pair], log2_scale, shift[pair % 2]));
            const float b = exp2_approx(fmaf(scores[2 * pair + 1], log2_scale, shift[pair % 2]));
            row_sum[pair % 2] += a + b;
            p[pair] = Operand::pack(a, b);
        }
        return rescales;
    }
    DEVICE float inverse_sum(int row) const { return 1 / lane_sum(row_sum[row], 4); }
};
