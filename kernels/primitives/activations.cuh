// Functions that the formulas of pointwise.cu can call, besides the maths library. Each returns NaN for NaN.
#pragma once
#include "primitives/numbers.cuh"

// Returns x * sigmoid(slope).
DEVICE float gated(float x, float slope) { return x * inverse_approx(1 + exp2_approx(-slope * LOG2_E)); }
DEVICE float silu(float x) { return gated(x, x); }
DEVICE float gelu(float x) { return gated(x, x * (1.5957691216f + 0.0713548163f * x * x)); }
DEVICE float relu(float x) { return x < 0 ? 0 : x; }
DEVICE float hardsigmoid(float x) { return x >= 3 ? 1 : relu(x + 3) * (1.f / 6); }

// softplus(x) = relu(x) + log(1 + t), with t = exp(-|x|). log1pf is too slow to keep up with memory, so this sums the
// series of 2 atanh(t / (2 + t)), which is the same and needs few terms for t up to 1.
DEVICE float softplus(float x) {
    const float t = exp2_approx(-fabsf(x) * LOG2_E), s = t * inverse_approx(2 + t);
    float series = 0;
    UNROLL for (int n = 13; n > 0; n -= 2) series = series * (s * s) + 2.f / n;
    return relu(x) + s * series;
}
