// codes = round(rotate(matrix) / the row's scale), within INT8. zimage/formats/svdquant.py defines the matrix, and
// rotation.cuh the rotation, whose groups here have 256 values.
//
// All tensors are dense and 16-byte aligned. `rows` is a multiple of 16, `width` of 256, and `rank` of 32. A group of
// scales has a multiple of 16 values. Those scales are E4M3 if `scale_bytes` is 1, and otherwise BF16.
//
// A warp makes 16 rows of one group, as 16 pairs of mma accumulators. Write a column as 64 * run + 16 * quad_lane + j.
// Lane l has rows l / 4 and l / 4 + 8, the quad_lane l % 4, and every run and j. For each j, the columns of the mma
// are the runs and the quad_lanes. So one product rotates those two base-4 digits, and j's two stay within a thread.
#include "primitives/mma.cuh"
#include "quant/codes.cuh"

constexpr int GROUP = 256, WARP_ROWS = 16, RUNS = 4, RUN = 16;
static_assert(RANK_MULTIPLE == 32 && THREADS % 32 == 0, "a lane's 16 bytes of a factor serve two products");

struct Tile {
    float sums[RUN][2][4];

    DEVICE float& at(int row, int run, int j) { return sums[j][run / 2][2 * row + run % 2]; }
};

// The rotation's factor for one base-4 digit of two columns.
DEVICE float digit_factor(int a, int b) { return (a ^ b) == 3 ? -0.5f : 0.5f; }

// Rotates the digit of j that has this weight.
template <int WEIGHT>
DEVICE void rotate_digit(Values<RUN>& x) {
    UNROLL for (int other = 0; other < 4; ++other) {
        const int first = other * (4 / WEIGHT);
        const Quad four = {x[first], x[first + WEIGHT], x[first + 2 * WEIGHT], x[first + 3 * WEIGHT]};
        const float sum = four[0] + four[1] + four[2] + four[3];
        UNROLL for (int i = 0; i < 4; ++i) x[first + i * WEIGHT] = fmaf(sum, 0.5f, -four[3 - i]);
    }
}

// `up` is at this lane's first row, and `down` at the group's first column.
DEVICE void add_low_rank(Tile& tile, const f16* up, const f16* down, int rank) {
    const int quad = threadIdx.x % 32 / 4;
    down += (64 * (quad % 2) + RUN * (quad / 2)) * rank;
    NO_UNROLL for (int first = threadIdx.x % 4 * 8; first < rank; first += RANK_MULTIPLE) {
        const Packed<f16> top = load_packed(up + first), bottom = load_packed(up + 8 * rank + first);
        UNROLL for (int j = 0; j < RUN; ++j)
            UNROLL for (int half = 0; half < 2; ++half) {
                const Packed<f16> b = load_packed(down + (128 * half + j) * rank + first);
                UNROLL for (int word = 0; word < 4; word += 2) {
                    const u32 a[4] = {top.words[word], bottom.words[word], top.words[word + 1], bottom.words[word + 1]};
                    mma<f16>(tile.sums[j][half], a, b.words[word], b.words[word + 1]);
                }
            }
    }
}

// The values are first put into the codes' units, where they fit FP16. `row_scales` is at this lane's first row.
DEVICE void rotate_runs_and_lanes(Tile& tile, const float* row_scales) {
    const auto inverse = [](float scale) { return scale == 0 ? 0 : inverse_approx(scale); };
    const float inverses[2] = {inverse(row_scales[0]), inverse(row_scales[8])};
    const int quad = threadIdx.x % 32 / 4;
    const float of_lanes = digit_factor(threadIdx.x % 4, quad / 2);
    const auto entries = [&](int from, int to) {
        const auto entry = [&](int odd) { return of_lanes * digit_factor(2 * from + odd, 2 * to + quad % 2); };
        return f16::pack(entry(0), entry(1));
    };
    UNROLL for (auto& halves : tile.sums) {
        u32 a[4];
        UNROLL for (int i = 0; i < 4; ++i) {
            const int half = i / 2, row = i % 2;
            a[i] = f16::pack(halves[half][2 * row] * inverses[row], halves[half][2 * row + 1] * inverses[row]);
        }
        UNROLL for (int half = 0; half < 2; ++half) {
            UNROLL for (float& sum : halves[half]) sum = 0;
            mma<f16>(halves[half], a, entries(0, half), entries(1, half));
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
unpack_svdquant(const u8* data, const float* levels, const u8* group_scales, const float* row_factors,
                const float* column_factors, const f16* up, const f16* down, u8* codes, const float* row_scales,
                int scale_bytes, int groups, int rows, int width, int rank) {
    __shared__ float table[16];
    await_previous_kernel();
    if (threadIdx.x < 16) table[threadIdx.x] = levels[threadIdx.x];
    __syncthreads();  // The levels are there.
    const int first_row = (blockIdx.x * THREADS + threadIdx.x) / 32 * WARP_ROWS + threadIdx.x % 32 / 4;
    if (first_row >= rows) return;
    const int first_column = blockIdx.y * GROUP + threadIdx.x % 4 * RUN;

    u64 nibbles[2][RUNS];
    float scales[2][RUNS];
    UNROLL for (int row = 0; row < 2; ++row) {
        const i64 own = first_row + 8 * row;
        UNROLL for (int run = 0; run < RUNS; ++run) {
            const int column = first_column + 64 * run;
            const i64 at = own * groups + column / (width / groups);
            nibbles[row][run] = *reinterpret_cast<const u64*>(data + (own * width + column) / 2);
            const u32 bits = scale_bytes == 1 ? group_scales[at] : reinterpret_cast<const u16*>(group_scales)[at];
            const float scale = scale_bytes == 1 ? fp8::decode_one(bits) : bf16::unpack(bits, false);
            scales[row][run] = scale * row_factors[own];
        }
    }
    Tile tile;
    UNROLL for (int run = 0; run < RUNS; ++run) {
        const Values<RUN> factors = load_packed<RUN>(column_factors + first_column + 64 * run).unpack();
        UNROLL for (int row = 0; row < 2; ++row)
            UNROLL for (int j = 0; j < RUN; ++j)
                tile.at(row, run, j) = table[nibbles[row][run] >> 4 * j & 15] * scales[row][run] * factors[j];
    }
    add_low_rank(tile, up + i64(first_row) * rank, down + blockIdx.y * GROUP * rank, rank);
    rotate_runs_and_lanes(tile, row_scales + first_row);

    UNROLL for (int row = 0; row < 2; ++row)
        UNROLL for (int run = 0; run < RUNS; ++run) {
            Values<RUN> x;
            UNROLL for (int j = 0; j < RUN; ++j) x[j] = tile.at(row, run, j);
            rotate_digit<1>(x);
            rotate_digit<4>(x);
            u8* to = codes + i64(first_row + 8 * row) * width + first_column + 64 * run;
            store_global(to, encode_all<int8>(x, [](float unit) { return unit; }));
        }
}
