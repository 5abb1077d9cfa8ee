// Rotates x and quantises it to eight bits: see rotation.cuh. x: [rows, dim] of ELEMENT, with 16-byte aligned rows.
// Each block takes one row: see row.cuh.
#include "quant/rotation.cuh"

extern "C" __global__ void __launch_bounds__(1024)
rotate(const ELEMENT* x, i64 stride, u8* codes, float* scales, int dim) {
    const i64 row = blockIdx.x;
    const RowShare<ELEMENT> mine(dim, rotation_place());
    await_previous_kernel();
    Packed<ELEMENT> values[mine.RUNS];
    mine.read<true>(values, x + row * stride);  // Evicting x first makes this 6% faster on an H200.
    rotate_and_quantize(mine, values, codes + row * dim, scales + row);
}
