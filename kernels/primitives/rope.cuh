// RMSNorm of one head, then RoPE, on a head that is spread over `lanes` neighbouring lanes.
#pragma once
#include "primitives/numbers.cuh"

DEVICE Fragment normalise_head(Fragment x, const Fragment& weight, int lanes, float eps) {
    const float inverse_rms = rsqrtf(lane_sum(sum_of_squares(x), lanes) / (8 * lanes) + eps);
    UNROLL for (int i = 0; i < 8; ++i) x[i] *= inverse_rms * weight[i];
    return x;
}

// Rotates (x[0], x[1]), (x[2], x[3]), ... by `rope`: cos, sin, cos, sin, ...
DEVICE Fragment apply_rope(const Fragment& x, const Fragment& rope) {
    Fragment y;
    UNROLL for (int i = 0; i < 8; i += 2) {
        y[i] = x[i] * rope[i] - x[i + 1] * rope[i + 1];
        y[i + 1] = x[i] * rope[i + 1] + x[i + 1] * rope[i];
    }
    return y;
}
