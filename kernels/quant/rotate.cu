// Rotates x and quantises it to eight bits: see rotation.cuh. x: [rows, dim] of ELEMENT, with 16-byte aligned rows.
// Each block reads one row once, and keeps it in registers: dim <= VALUES_PER_THREAD * blockDim.x.
#include "quant/rotation.cuh"

constexpr int FRAGMENTS = VALUES_PER_THREAD / 8;

extern "C" __global__ void __launch_bounds__(1024)
rotate(const ELEMENT* x, i64 stride, u8* codes, float* scales, int dim) {
    const i64 row = blockIdx.x;
    await_previous_kernel();
    Packed<ELEMENT> values[FRAGMENTS] = {};
    UNROLL for (int f = 0, column = 8 * rotation_fragment(); f < FRAGMENTS; ++f, column += 8 * blockDim.x)
        if (column < dim) values[f] = load_packed(x + row * stride + column);
    rotate_and_quantize(values, codes + row * dim, scales + row, dim);
}
