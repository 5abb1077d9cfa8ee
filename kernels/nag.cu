// Normalised attention guidance. For each row z of `positive`, and its partner n in `negative`:
//
// g   = z + (scale - 1) * (z - n)
// out = z + alpha * (g * min(1, tau * |z| / |g|) - z)    where |.| is the L1 norm of the row
//
// The first `own_rows` rows of `negative` are copied to the output, and the guided rows follow them. The partner of
// row r of `positive` is row (own_rows + r) % negative_rows. All three are dense, with 16-byte aligned rows.
// Each block takes one pair of rows: see row.cuh.
#include "primitives/row.cuh"

using T = ELEMENT;

constexpr int N = RowShare<T>::N, RUNS = RowShare<T>::RUNS;
using Run = Values<N>;

extern "C" __global__ void __launch_bounds__(1024)
nag(const T* positive, const T* negative, const float* scale, T* out, int own_rows, int negative_rows, int dim,
    float tau, float alpha) {
    __shared__ float partials[2][32];
    const int row = blockIdx.x;
    const RowShare<T> mine(dim);
    out += i64(row) * dim;
    await_previous_kernel();

    Packed<T, N> wanted[RUNS], unwanted[RUNS];
    mine.read(unwanted, negative + i64(row % negative_rows) * dim);
    if (row < own_rows) {
        FOR_EACH_RUN(mine) mine.write(out, run, unwanted[run]);
        return;
    }
    mine.read(wanted, positive + i64(row - own_rows) * dim);
    const float push = *scale - 1;
    Run guided[RUNS];
    float plain_norm = 0, guided_norm = 0;
    FOR_EACH_RUN(mine) {
        const Run z = wanted[run].unpack(), n = unwanted[run].unpack();
        UNROLL for (int i = 0; i < N; ++i) {
            guided[run][i] = z[i] + push * (z[i] - n[i]);
            plain_norm += fabsf(z[i]);
            guided_norm += fabsf(guided[run][i]);
        }
    }
    const float limit = tau * block_sum(plain_norm, partials[0]);
    guided_norm = block_sum(guided_norm, partials[1]);
    const float weight = guided_norm > limit ? alpha * limit / guided_norm : alpha;
    FOR_EACH_RUN(mine) {
        Run z = wanted[run].unpack();
        UNROLL for (int i = 0; i < N; ++i) z[i] = weight * guided[run][i] + (1 - alpha) * z[i];
        mine.write(out, run, Packed<T, N>::of(z));
    }
}
