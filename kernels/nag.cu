// Normalised attention guidance. For each row z of `positive`, and its partner n in `negative`:
//
// g   = z + (scale - 1) * (z - n)
// out = z + alpha * (g * min(1, tau * |z| / |g|) - z)    where |.| is the L1 norm of the row
//
// The first `own_rows` rows of `negative` are copied to the output, and the guided rows follow them. The partner of
// row r of `positive` is row (own_rows + r) % negative_rows. All three are dense, with 16-byte aligned rows.
// Each block reads one pair of rows once, and keeps it in registers: dim <= VALUES_PER_THREAD * blockDim.x.
#include "primitives/numbers.cuh"

using T = ELEMENT;

constexpr int N = 16 / sizeof(T), FRAGMENTS = VALUES_PER_THREAD / N;
using Run = Values<N>;

#define FOR_EACH_FRAGMENT \
    UNROLL for (int f = 0, column = N * threadIdx.x; f < FRAGMENTS; ++f, column += N * blockDim.x) if (column < dim)

extern "C" __global__ void __launch_bounds__(1024)
nag(const T* positive, const T* negative, const float* scale, T* out, int own_rows, int negative_rows, int dim,
    float tau, float alpha) {
    __shared__ float partials[2][32];
    const int row = blockIdx.x;
    negative += i64(row % negative_rows) * dim;
    out += i64(row) * dim;
    await_previous_kernel();

    Packed<T, N> wanted[FRAGMENTS], unwanted[FRAGMENTS];
    FOR_EACH_FRAGMENT unwanted[f] = load_packed<N>(negative + column);
    if (row < own_rows) {
        FOR_EACH_FRAGMENT store(out + column, unwanted[f]);
        return;
    }
    FOR_EACH_FRAGMENT wanted[f] = load_packed<N>(positive + i64(row - own_rows) * dim + column);
    const float push = *scale - 1;
    Run guided[FRAGMENTS];
    float plain_norm = 0, guided_norm = 0;
    FOR_EACH_FRAGMENT {
        const Run z = wanted[f].unpack(), n = unwanted[f].unpack();
        UNROLL for (int i = 0; i < N; ++i) {
            guided[f][i] = z[i] + push * (z[i] - n[i]);
            plain_norm += fabsf(z[i]);
            guided_norm += fabsf(guided[f][i]);
        }
    }
    const float limit = tau * block_sum(plain_norm, partials[0]);
    guided_norm = block_sum(guided_norm, partials[1]);
    const float weight = guided_norm > limit ? alpha * limit / guided_norm : alpha;
    FOR_EACH_FRAGMENT {
        Run z = wanted[f].unpack();
        UNROLL for (int i = 0; i < N; ++i) z[i] = weight * guided[f][i] + (1 - alpha) * z[i];
        store(out + column, Packed<T, N>::of(z));
    }
}
