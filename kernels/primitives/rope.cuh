// RMSNorm and RoPE, on a fragment of one head.
#pragma once
#include "primitives/numbers.cuh"

// `variance` is the mean of the whole head's squares, plus eps.
DEVICE Fragment normalise_head(Fragment x, const Fragment& weight, float variance) {
    const float inverse_rms = rsqrtf(variance);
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
