// What the formulas of pointwise.cu may call, beside the maths library. NaN passes through each.
#pragma once
#include "primitives/numbers.cuh"

// x * sigmoid(slope)
DEVICE float gated(float x, float slope) { return __fdividef(x, 1 + __expf(-slope)); }
DEVICE float silu(float x) { return gated(x, x); }
DEVICE float gelu(float x) { return gated(x, x * (1.5957691216f + 0.0713548163f * x * x)); }
DEVICE float gelu_erf(float x) { return x * fmaf(erff(x * 0.70710678f), 0.5f, 0.5f); }
DEVICE float relu(float x) { return x < 0 ? 0 : x; }
DEVICE float hardsigmoid(float x) { return x >= 3 ? 1 : relu(x + 3) * (1.f / 6); }

// log(1 + t) as 2 atanh(t / (2 + t)), whose series is short for t up to 1. log1pf would not keep up with memory.
DEVICE float softplus(float x) {
    const float t = __expf(-fabsf(x)), s = __fdividef(t, 2 + t);
    float series = 0;
    UNROLL for (int n = 13; n > 0; n -= 2) series = series * (s * s) + 2.f / n;
    return relu(x) + s * series;
}
