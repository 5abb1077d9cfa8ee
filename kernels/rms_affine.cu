// x_out = x + gate * rms(branch)    or x + branch with no gate, or x with no branch
// y     = rms(x_out) * scale        with the row's mean taken out first if `centre`
//
// x, branch, x_out: [tokens, dim] of T, rows 16-byte aligned; x_out may be null. gate, scale: [dim] FP32.
// y is of NORMED, which is as wide as T.
// Each block reads one row once, and keeps it in registers: dim <= VALUES_PER_THREAD * blockDim.x.
// With CODE, y is rounded to NORMED and then rotated and quantised to eight bits: see rotation.cuh.
#ifdef CODE
#include "quant/rotation.cuh"
#define MY_FRAGMENT rotation_fragment()
#else
#include "primitives/numbers.cuh"
#define MY_FRAGMENT threadIdx.x
#endif

using T = ELEMENT;

constexpr int N = 16 / sizeof(T), FRAGMENTS = VALUES_PER_THREAD / N;
using Run = Values<N>;
// A block waits at up to three barriers with no read in flight, so it prefetches the row this far ahead into L2.
constexpr u32 BYTES_AHEAD = 3 << 19;

#define FOR_EACH_FRAGMENT \
    UNROLL for (int f = 0, column = N * MY_FRAGMENT; f < FRAGMENTS; ++f, column += N * blockDim.x) if (column < dim)

extern "C" __global__ void __launch_bounds__(1024)
rms_affine(const T* x, i64 x_stride, const T* branch, i64 branch_stride, const float* gate, const float* scale,
           T* x_out, void* y, float* y_scales, int dim, float eps, float branch_eps, int centre) {
    __shared__ float partials[3][32];
    const i64 row = blockIdx.x;
    await_previous_kernel();

    Packed<T, N> stream[FRAGMENTS], added[FRAGMENTS];
    FOR_EACH_FRAGMENT stream[f] = load_packed<N>(x + row * x_stride + column);
    if (branch) {
        FOR_EACH_FRAGMENT added[f] = load_packed<N>(branch + row * branch_stride + column);
        const i64 later = threadIdx.x == 0 ? row + BYTES_AHEAD / u32(dim * sizeof(T)) : gridDim.x;
        if (later < gridDim.x) prefetch(x + later * x_stride, dim), prefetch(branch + later * branch_stride, dim);
        float inverse_rms = 1;
        if (gate) {
            float squares = 0;
            FOR_EACH_FRAGMENT squares += sum_of_squares(added[f].unpack());
            inverse_rms = rsqrtf(block_sum(squares, partials[0]) / dim + branch_eps);
        }
        FOR_EACH_FRAGMENT {
            Run sum = stream[f].unpack();
            const Run term = added[f].unpack();
            const Run factor = gate ? load_packed<N>(gate + column).unpack() : Run{};
            UNROLL for (int i = 0; i < N; ++i) sum[i] += term[i] * inverse_rms * (gate ? factor[i] : 1);
            stream[f] = Packed<T, N>::of(sum);
        }
    }
    if (x_out) FOR_EACH_FRAGMENT store(x_out + row * dim + column, stream[f]);

    Run values[FRAGMENTS];
    FOR_EACH_FRAGMENT values[f] = stream[f].unpack();
    if (centre) {
        float sum = 0;
        FOR_EACH_FRAGMENT UNROLL for (int i = 0; i < N; ++i) sum += values[f][i];
        const float mean = block_sum(sum, partials[1]) / dim;
        FOR_EACH_FRAGMENT UNROLL for (int i = 0; i < N; ++i) values[f][i] -= mean;
    }
    float squares = 0;
    FOR_EACH_FRAGMENT squares += sum_of_squares(values[f]);
    const float inverse_rms = rsqrtf(block_sum(squares, partials[2]) / dim + eps);
    Packed<NORMED, N> normed[FRAGMENTS] = {};
    FOR_EACH_FRAGMENT {
        const Run factor = load_packed<N>(scale + column).unpack();
        UNROLL for (int i = 0; i < N; ++i) values[f][i] *= inverse_rms * factor[i];
        normed[f] = Packed<NORMED, N>::of(values[f]);
    }
#ifdef CODE
    rotate_and_quantize(normed, static_cast<u8*>(y) + row * dim, y_scales + row, dim);
#else
    FOR_EACH_FRAGMENT store(static_cast<NORMED*>(y) + row * dim + column, normed[f]);
#endif
}
