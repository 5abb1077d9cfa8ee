// out = silu(gate) * up, where gate_up: [tokens, 2 * features] holds gate, then up; out: [tokens, features].
// All of T, with features a multiple of 8. One thread a fragment: a row a block in x, its columns in y.
#include "primitives/numbers.cuh"

using T = ELEMENT;

extern "C" __global__ void swiglu(const T* gate_up, i64 stride, T* out, int features) {
    const i64 row = blockIdx.x;
    const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    await_previous_kernel();
    if (column >= features) return;
    Fragment gate = load(gate_up + row * stride + column);
    const Fragment up = load(gate_up + row * stride + features + column);
    UNROLL for (int i = 0; i < 8; ++i) gate[i] = silu(gate[i]) * up[i];
    store(out + row * features + column, gate);
}
