// x_out = x + gate * rms(branch)    or x + branch with no gate, or x with no branch
// y     = rms(x_out) * scale        with the row's mean taken out first if `centre`
//
// x, branch, x_out: [tokens, dim] of T, rows 16-byte aligned; x_out may be null. gate, scale: [dim] FP32.
// y is of NORMED, which is as wide as T.
// Each block takes one row: see row.cuh.
// With CODE, y is rounded to NORMED and then rotated and quantised to eight bits: see rotation.cuh.
#ifdef CODE
#include "quant/rotation.cuh"
#define MY_PLACE rotation_place()
#else
#include "primitives/row.cuh"
#define MY_PLACE threadIdx.x % 32
#endif

using T = ELEMENT;

constexpr int N = RowShare<T>::N, RUNS = RowShare<T>::RUNS;
using Run = Values<N>;
// A block waits at up to three barriers with no read in flight, so it prefetches the row this far ahead into L2.
constexpr u32 BYTES_AHEAD = 3 << 19;

DEVICE float inverse_rms(const Run (&runs)[RUNS], int dim, float eps, float (&partials)[32]) {
    float squares = 0;
    UNROLL for (const Run& run : runs) squares += sum_of_squares(run);
    return rsqrtf(block_sum(squares, partials) * inverse_approx(dim) + eps);
}

extern "C" __global__ void __launch_bounds__(1024)
rms_affine(const T* x, i64 x_stride, const T* branch, i64 branch_stride, const float* gate, const float* scale,
           T* x_out, void* y, float* y_scales, int dim, float eps, float branch_eps, int centre) {
    __shared__ float partials[3][32];
    const i64 row = blockIdx.x;
    const RowShare<T> mine(dim, MY_PLACE);
    await_previous_kernel();

    Packed<T, N> stream[RUNS], added[RUNS];
    Run values[RUNS];
    mine.read(stream, x + row * x_stride);
    if (branch) {
        mine.read(added, branch + row * branch_stride);
        if (threadIdx.x == 0) {
            const i64 later = row + BYTES_AHEAD / u32(dim * sizeof(T));
            if (later < gridDim.x) prefetch(x + later * x_stride, dim), prefetch(branch + later * branch_stride, dim);
        }
        const auto add = [&](int run, Run term) {
            term += stream[run].unpack();
            stream[run] = Packed<T, N>::of(term);
        };
        FOR_EACH_RUN(mine) values[run] = added[run].unpack();
        if (gate) {
            const float inverse = inverse_rms(values, dim, branch_eps, partials[0]);
            FOR_EACH_RUN(mine) add(run, values[run] * inverse * mine.factors(gate, run));
        } else {
            FOR_EACH_RUN(mine) add(run, values[run]);
        }
    }
    if (x_out) FOR_EACH_RUN(mine) mine.write(x_out + row * dim, run, stream[run]);

    FOR_EACH_RUN(mine) values[run] = stream[run].unpack();
    if (centre) {
        float sum = 0;
        FOR_EACH_RUN(mine) UNROLL for (float value : values[run].values) sum += value;
        const float mean = block_sum(sum, partials[1]) / dim;
        FOR_EACH_RUN(mine) UNROLL for (float& value : values[run].values) value -= mine.has(run) ? mean : 0;
    }
    const float inverse = inverse_rms(values, dim, eps, partials[2]);
    Packed<NORMED, N> normed[RUNS];
    FOR_EACH_RUN(mine) normed[run] = Packed<NORMED, N>::of(values[run] * inverse * mine.factors(scale, run));
#ifdef CODE
    rotate_and_quantize(mine, normed, static_cast<u8*>(y) + row * dim, y_scales + row);
#else
    FOR_EACH_RUN(mine) mine.write(static_cast<NORMED*>(y) + row * dim, run, normed[run]);
#endif
}
