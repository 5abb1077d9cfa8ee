// The main loop for SM80 and later: mma.sync and cp.async. See epilogues.cuh for the formula.
//
// One block a tile of 128 tokens, in steps of 64 bytes along the depth. All eight warps both copy and multiply. A warp has
// 64 tokens, and the same 32 rows of both slabs of one half.
//
// Shared memory, 96 KiB, which consumer cards have: 4 stages of (128 + 256) rows of 64 bytes, reused for staging.
// x and weight have 16-byte aligned rows; depth is a multiple of 16 bytes, and features of 8.
#include "gemm/epilogues.cuh"
#include "primitives/sm80.cuh"

constexpr int ROW_BYTES = 64, STAGES = 4;
constexpr int STEP = ROW_BYTES / sizeof(Operand), STAGE_BYTES = (TOKENS + SLABS * SLAB_ROWS) * ROW_BYTES;
constexpr int COPIES = STAGE_BYTES / 16 / THREADS;  // Each is 64 rows: two of tokens, then the slabs.
static_assert(TOKENS == 128 && THREADS == 256 && SHARED_BYTES == STAGES * STAGE_BYTES, "as the contract says");
static_assert(2 * TOKENS * Staging::ROW_BYTES <= STAGES * STAGE_BYTES, "the staged tile must fit in the stages");

// The swizzle puts the eight rows that ldmatrix reads together into different banks.
DEVICE u32 offset_of(int row, int fragment) { return row * ROW_BYTES + (fragment ^ row / 2 % 4) * 16; }

// A warp's operands for 32 bytes of depth.
struct Operands {
    u32 tokens[4][4], weights[4][4];

    DEVICE void load(u32 stage, int first_token, int first_row, int fragment) {
        const int lane = threadIdx.x % 32;
        const u32 token_at = stage + offset_of(first_token + lane % 16, fragment + lane / 16);
        const u32 weight_at = stage + offset_of(first_row + lane % 8 + lane / 16 * 8, fragment + lane / 8 % 2);
        UNROLL for (int i = 0; i < 4; ++i) {
            load_matrices(tokens[i], token_at + 16 * i * ROW_BYTES);
            load_matrices(weights[i], weight_at + (i / 2 * SLAB_ROWS + i % 2 * 16) * ROW_BYTES);
        }
    }
    DEVICE void multiply(Sum (&sums)[4][8][4]) const {
        UNROLL for (int m = 0; m < 4; ++m)
            UNROLL for (int n = 0; n < 8; ++n)
                mma(sums[m][n], tokens[m], weights[n / 2][n % 2 * 2], weights[n / 2][n % 2 * 2 + 1]);
    }
};

// A warp's 32 rows of the first slab start at `weight_row`, and those of the second `slab_step` rows later.
template <typename E>
DEVICE void stage(const Problem& problem, const Staging& staging, const Sum (&sums)[4][8][4], int first_token,
                  int first_fragment, int weight_row, int slab_step) {
    const int lane = threadIdx.x % 32;
    float row_scales[8][2];
    UNROLL for (int i = 0; i < 16; ++i)
        row_scales[i / 2][i % 2] = row_scale(problem, weight_row + i / 8 * slab_step + i / 2 % 4 * 8 + lane % 4 * 2 + i % 2);
    UNROLL for (int eighth = 0; eighth < 8; ++eighth) {
        const int row = first_token + 8 * eighth + lane / 4;
        const float scale = token_scale(problem, staging.token + row);
        const auto product = [&](int n, int i) { return sums[eighth / 2][n][eighth % 2 * 2 + i] * scale * row_scales[n][i]; };
        UNROLL for (int n = 0; n < (E::GATED ? 4 : 8); ++n) {
            u32* to = reinterpret_cast<u32*>(staging.at(row, first_fragment + n / 4 * 8 + n % 4)) + lane % 4;
            if constexpr (E::GATED)
                *to = Out::pack(E::combine(product(n, 0), product(n + 4, 0)), E::combine(product(n, 1), product(n + 4, 1)));
            else
                *to = Out::pack(product(n, 0), product(n, 1));
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
ENTRY(const Operand* x, i64 x_stride, const Operand* weight, i64 weight_stride, const Problem problem,
      const Epilogue epilogue) {
    const int2 tile = Tiles<TOKENS>(problem)[blockIdx.x];
    const u32 stages = shared_address(shared_memory);
    const int warp = threadIdx.x / 32, half = warp / 4;
    const int first_token = warp % 2 * 64, quarter = warp / 2 % 2;
    const int first_row = TOKENS + 2 * half * SLAB_ROWS + 32 * quarter;

    // Rows past the end repeat the last one; their products are never written.
    const int copy_row = threadIdx.x / 4, copy_column = threadIdx.x % 4 * (STEP / 4);
    const int weight_rows = problem.features * (Epilogue::GATED ? 2 : 1);
    const Operand* sources[COPIES];
    UNROLL for (int i = 0; i < COPIES; ++i)
        sources[i] = i < 2 ? x + min(tile.x + 64 * i + copy_row, problem.tokens - 1) * x_stride
                           : weight + min(slab_row(problem, tile.y, i - 2) + copy_row, weight_rows - 1) * weight_stride;
    const auto copy_step = [&](int step) {
        const int column = step * STEP + copy_column;
        const bool valid = column < problem.depth;
        const u32 to = stages + step % STAGES * STAGE_BYTES + offset_of(copy_row, threadIdx.x % 4);
        UNROLL for (int i = 0; i < COPIES; ++i)
            copy_async(to + 64 * i * ROW_BYTES, sources[i] + (valid ? column : 0), valid);
        commit_copies();
    };

    await_previous_kernel();
    UNROLL for (int step = 0; step < STAGES - 1; ++step) copy_step(step);
    await_copies<STAGES - 2>();
    __syncthreads();  // The first stage has arrived.

    Sum sums[4][8][4] = {};
    Operands even, odd;
    even.load(stages, first_token, first_row, 0);
    for (int step = 0; step * STEP < problem.depth; ++step) {
        odd.load(stages + step % STAGES * STAGE_BYTES, first_token, first_row, 2);
        copy_step(step + STAGES - 1);
        even.multiply(sums);
        await_copies<STAGES - 2>();
        __syncthreads();  // The next stage has arrived, and this one is in registers, so it can be overwritten.
        even.load(stages + (step + 1) % STAGES * STAGE_BYTES, first_token, first_row, 0);
        odd.multiply(sums);
    }
    await_copies<0>();
    __syncthreads();  // No copy or read of the stages is left.
    if (RAW_SUMS) {
        const int token = tile.x + first_token + threadIdx.x % 32 / 4;
        const int feature = tile.y + half * HALF_FEATURES + 32 * quarter + threadIdx.x % 4 * 2;
        UNROLL for (int m = 0; m < 4; ++m)
            UNROLL for (int n = 0; n < 8; ++n)
                UNROLL for (int i = 0; i < 4; ++i)
                    problem.write_sum(token + 16 * m + i / 2 * 8, feature + n / 4 * SLAB_ROWS + n % 4 * 8 + i % 2,
                                      sums[m][n][i]);
        return;
    }

    const Staging staging = {{shared_memory + half * TOKENS * Staging::ROW_BYTES},
                             tile.x, tile.y + half * HALF_FEATURES, min(TOKENS, problem.tokens - tile.x)};
    stage<Epilogue>(problem, staging, sums, first_token, 4 * quarter, slab_row(problem, tile.y, 2 * half) + 32 * quarter,
                    slab_row(problem, 0, 1));
    __syncthreads();  // Every warp has staged its part.
    staging.write_out<4>(problem, epilogue, 0);
}
