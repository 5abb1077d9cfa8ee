// The main loop for SM75 and later, on mma.sync. See epilogues.cuh for the formula.
//
// A block takes one tile, of up to four strips of STRIP tokens, in steps of 64 bytes along the depth. All eight warps
// both copy and multiply. A warp has 16 tokens of each strip, and the same 32 rows of both slabs of one half.
// A tile pays only for the strips that it has, and the short tiles of the last tokens come last, to fill the gaps.
//
// The tiles of the last wave may be split along the depth. Each of their blocks leaves its sums in global memory, and
// the last to finish adds them up in a fixed order, so the result never depends on timing.
//
// Shared memory: stages of (128 + 256) rows of 64 bytes, reused for staging. Four take 96 KiB; SM75 has two, in 64.
// x and weight have rows of whole, aligned runs of 16 bytes, in which their strides count. features is a multiple of 8.
#include "gemm/epilogues.cuh"
#include "primitives/mma.cuh"

constexpr int TOKENS = STRIPS * STRIP, STAGES = HAS_ASYNC_COPIES ? 4 : 2;
constexpr int STEP = STEP_BYTES / sizeof(Operand), STAGE_BYTES = (TOKENS + SLABS * SLAB_ROWS) * STEP_BYTES;
constexpr int COPY_ROWS = 64, TOKEN_COPIES = TOKENS / COPY_ROWS, COPIES = TOKEN_COPIES + SLABS;
static_assert(STRIP == 32 && STRIPS == 4 && STEP_BYTES == 64 && THREADS == 256, "the tile is as the contract says");
static_assert(STAGES * STAGE_BYTES <= (HAS_ASYNC_COPIES ? SHARED_BYTES : SM75_SHARED_BYTES), "the stages must fit");
static_assert(2 * TOKENS * Staging::ROW_BYTES <= SM75_SHARED_BYTES, "the staged tile must fit");

using Run = Packed<u8, 16>;
constexpr int STEP_RUNS = STEP_BYTES / sizeof(Run);
using Sums = Sum[STRIPS][8][4];
struct alignas(16) FourSums {
    Sum values[4];
};

struct Schedule {
    FourSums* partials;  // These are [split tiles, splits, STRIPS, 8, THREADS].
    int* arrivals;  // Each split tile counts its finished blocks here, from 0.
    int height;  // The tokens of a tile, in whole strips.
    int whole_tiles;  // So many tiles come before the first that is split.
    int splits;
};

// The swizzle puts the eight rows that ldmatrix reads together into different banks.
DEVICE u32 offset_of(int row, int fragment) { return row * STEP_BYTES + (fragment ^ row / 2 % 4) * 16; }

DEVICE u32 stage_of(int step) { return u32(step) % STAGES * STAGE_BYTES; }

// Brings the operands of each step into shared memory. A thread copies 16 bytes of every 64th row.
struct Copier {
    const Run *x, *weight;
    u32 offsets[COPIES];  // They count runs, and take half the registers that pointers would.
    int runs;  // So many of each row belong to this block.
    Run on_the_way[COPIES];  // SM75 has to pass them through registers.

    // Rows past the end repeat the last one; their products are never written.
    DEVICE Copier(const Run* x, u32 x_stride, const Run* weight, u32 weight_stride, const Problem& problem, int2 tile,
                  int first_step, int end_step)
        : x(x), weight(weight) {
        const int row = threadIdx.x / 4, weight_rows = problem.features * (Epilogue::GATED ? 2 : 1);
        const int first_run = first_step * STEP_RUNS;
        UNROLL for (int i = 0; i < TOKEN_COPIES; ++i)
            offsets[i] = min(tile.x + COPY_ROWS * i + row, problem.tokens - 1) * x_stride + first_run;
        UNROLL for (int i = 0; i < SLABS; ++i)
            offsets[TOKEN_COPIES + i] =
                min(slab_row(problem, tile.y, i) + row, weight_rows - 1) * weight_stride + first_run;
        runs = min(end_step * STEP_RUNS, problem.depth / (STEP / STEP_RUNS)) - first_run;
    }
    DEVICE static bool is_needed(int copy, int strips) {
        return copy >= TOKEN_COPIES || copy * COPY_ROWS < strips * STRIP;
    }
    DEVICE static u32 target(int step, int copy) {
        return stage_of(step) + offset_of(threadIdx.x / 4, threadIdx.x % 4) + copy * COPY_ROWS * STEP_BYTES;
    }
    DEVICE void start(int step, int strips) {
        const int run = step * STEP_RUNS + threadIdx.x % STEP_RUNS;
        const bool valid = run < runs;
        UNROLL for (int i = 0; i < COPIES; ++i) {
            if (!is_needed(i, strips)) continue;
            const Run* from = (i < TOKEN_COPIES ? x : weight) + (offsets[i] + (valid ? run : 0));
            if (HAS_ASYNC_COPIES) copy_async(shared_address(shared_memory) + target(step, i), from, valid);
            else on_the_way[i] = valid ? *from : Run{};
        }
        if (HAS_ASYNC_COPIES) commit_copies();
    }
    // Waits until every thread's copies for this step have arrived. On SM75 it also starts those of the next step.
    DEVICE void await(int step, int strips) {
        if (HAS_ASYNC_COPIES) {
            await_copies<STAGES - 2>();
        } else {
            UNROLL for (int i = 0; i < COPIES; ++i)
                if (is_needed(i, strips)) store(shared_memory + target(step, i), on_the_way[i]);
            start(step + 1, strips);
        }
        __syncthreads();  // Each warp also has the step before in its registers, so that stage can be overwritten.
    }
};

DEVICE int warp_half() { return threadIdx.x / 128; }
DEVICE int warp_token() { return threadIdx.x / 32 % 2 * 16; }  // It counts within each strip.
DEVICE int warp_row() { return threadIdx.x / 64 % 2 * 32; }  // It counts within each slab.

// A warp's operands for 32 bytes of depth.
template <int TILE_STRIPS>
struct Operands {
    u32 tokens[TILE_STRIPS][4], weights[4][4];

    DEVICE void load(int step, int fragment) {
        const int lane = threadIdx.x % 32, first_row = TOKENS + 2 * warp_half() * SLAB_ROWS + warp_row();
        const u32 stage = shared_address(shared_memory) + stage_of(step);
        const u32 token_at = stage + offset_of(warp_token() + lane % 16, fragment + lane / 16);
        const u32 weight_at = stage + offset_of(first_row + lane % 8 + lane / 16 * 8, fragment + lane / 8 % 2);
        UNROLL for (int i = 0; i < 4; ++i) {
            if (i < TILE_STRIPS) load_matrices(tokens[i], token_at + i * STRIP * STEP_BYTES);
            load_matrices(weights[i], weight_at + (i / 2 * SLAB_ROWS + i % 2 * 16) * STEP_BYTES);
        }
    }
    DEVICE void multiply(Sums& sums) const {
        UNROLL for (int m = 0; m < TILE_STRIPS; ++m)
            UNROLL for (int n = 0; n < 8; ++n)
                mma<Operand>(sums[m][n], tokens[m], weights[n / 2][n % 2 * 2], weights[n / 2][n % 2 * 2 + 1]);
    }
};

template <int TILE_STRIPS>
DEVICE void main_loop(Sums& sums, Copier& copier) {
    UNROLL for (int step = 0; step < STAGES - 1; ++step) copier.start(step, TILE_STRIPS);
    copier.await(0, TILE_STRIPS);
    Operands<TILE_STRIPS> even, odd;
    even.load(0, 0);
    NO_UNROLL for (int step = 0; step * STEP_RUNS < copier.runs; ++step) {
        odd.load(step, 2);
        if (HAS_ASYNC_COPIES) copier.start(step + STAGES - 1, TILE_STRIPS);
        even.multiply(sums);
        copier.await(step + 1, TILE_STRIPS);
        even.load(step + 1, 0);
        odd.multiply(sums);
    }
    if (HAS_ASYNC_COPIES) await_copies<0>();
    __syncthreads();  // No copy or read of the stages is left.
}

// Returns whether this block is the last of its tile to finish. It then has the whole sums.
DEVICE bool join_splits(Sums& sums, const Schedule& schedule, int split_tile, int split, int strips) {
    constexpr int PER_SPLIT = STRIPS * 8 * THREADS;
    FourSums* partials = schedule.partials + i64(split_tile) * schedule.splits * PER_SPLIT + threadIdx.x;
    UNROLL for (int i = 0; i < STRIPS * 8; ++i) {
        const Sum* own = sums[i / 8][i % 8];
        if (i / 8 < strips) partials[split * PER_SPLIT + i * THREADS] = {own[0], own[1], own[2], own[3]};
    }
    __threadfence();
    __syncthreads();  // Every thread's sums can be seen by other blocks.
    const bool last = threadIdx.x == 0 && atomicAdd(schedule.arrivals + split_tile, 1) == schedule.splits - 1;
    if (!__syncthreads_or(last)) return false;
    __threadfence();
    UNROLL for (int i = 0; i < STRIPS * 32; ++i) sums[i / 32][i / 4 % 8][i % 4] = 0;
    NO_UNROLL for (int other = 0; other < schedule.splits; ++other, partials += PER_SPLIT)
        UNROLL for (int m = 0; m < STRIPS; ++m) {
            if (m >= strips) continue;
            FourSums theirs[8];
            UNROLL for (int n = 0; n < 8; ++n) theirs[n] = partials[(8 * m + n) * THREADS];
            UNROLL for (int i = 0; i < 32; ++i) sums[m][i / 4][i % 4] += theirs[i / 4].values[i % 4];
        }
    return true;
}

DEVICE void write_sums(const Problem& problem, const Sums& sums, int2 tile, int strips) {
    const int token = tile.x + warp_token() + threadIdx.x % 32 / 4;
    const int feature = tile.y + warp_half() * HALF_FEATURES + warp_row() + threadIdx.x % 4 * 2;
    UNROLL for (int m = 0; m < STRIPS; ++m)
        UNROLL for (int n = 0; n < 8; ++n)
            UNROLL for (int i = 0; i < 4; ++i)
                if (m < strips)
                    problem.write_sum(token + STRIP * m + i / 2 * 8, feature + n / 4 * SLAB_ROWS + n % 4 * 8 + i % 2,
                                      sums[m][n][i]);
}

// A warp's 64 rows and 64 tokens have their scales loaded before the main loop, two of each to a lane.
struct Scales {
    float rows[2], tokens[2];

    DEVICE Scales(const Problem& problem, int2 tile) {
        const int lane = threadIdx.x % 32;
        UNROLL for (int i = 0; i < 2; ++i) {
            rows[i] = row_scale(problem, slab_row(problem, tile.y, 2 * warp_half() + i) + warp_row() + lane, i);
            tokens[i] = token_scale(problem, tile.x + (2 * i + lane / 16) * STRIP + warp_token() + lane % 16);
        }
    }
    DEVICE static float of_lane(float scale, int lane) { return SCALED ? __shfl_sync(0xffffffff, scale, lane) : scale; }
};

template <typename E>
DEVICE void stage(const Staging& staging, const Sums& sums, const Scales& scales) {
    const int lane = threadIdx.x % 32;
    float row_scales[8][2];
    UNROLL for (int n = 0; n < 8; ++n)
        UNROLL for (int i = 0; i < 2; ++i)
            row_scales[n][i] = Scales::of_lane(scales.rows[n / 4], n % 4 * 8 + lane % 4 * 2 + i);
    UNROLL for (int eighth = 0; eighth < 2 * STRIPS; ++eighth) {
        const int row = eighth / 2 * STRIP + warp_token() + eighth % 2 * 8 + lane / 4;
        const float scale = Scales::of_lane(scales.tokens[eighth / 4], eighth % 4 * 8 + lane / 4);
        const auto product = [&](int n, int i) {
            return sums[eighth / 2][n][eighth % 2 * 2 + i] * scale * row_scales[n][i];
        };
        const auto result = [&](int n, int i) {
            if constexpr (E::GATED) return E::combine(product(n, i), product(n + 4, i));
            else return product(n, i);
        };
        UNROLL for (int n = 0; n < (E::GATED ? 4 : 8); ++n)
            reinterpret_cast<u32*>(staging.at(row, warp_row() / 8 + n / 4 * 8 + n % 4))[lane % 4] =
                Out::pack(result(n, 0), result(n, 1));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
ENTRY(const Run* x, u32 x_stride, const Run* weight, u32 weight_stride, const Problem problem,
      const Schedule schedule, const Epilogue epilogue) {
    const int past_whole = int(blockIdx.x) - schedule.whole_tiles, splits = past_whole < 0 ? 1 : schedule.splits;
    const int index = past_whole < 0 ? blockIdx.x : schedule.whole_tiles + past_whole / splits;
    const int split = past_whole < 0 ? 0 : past_whole % splits;
    const Tiles full(problem, schedule.height, problem.tokens / schedule.height);
    const int2 tile = index < full.count() ? full[index]
                                           : int2{full.rows * schedule.height, (index - full.count()) * TILE_FEATURES};
    const int tokens = min(schedule.height, problem.tokens - tile.x), strips = ceil_div(tokens, STRIP);
    const int steps = ceil_div(problem.depth, STEP);
    Copier copier(x, x_stride, weight, weight_stride, problem, tile, steps * split / splits,
                  steps * (split + 1) / splits);
    await_previous_kernel();

    const Scales scales(problem, tile);
    Sums sums = {};
    if (strips == 4) main_loop<4>(sums, copier);
    else if (strips == 3) main_loop<3>(sums, copier);
    else if (strips == 2) main_loop<2>(sums, copier);
    else main_loop<1>(sums, copier);
    if (splits > 1 && !join_splits(sums, schedule, index - schedule.whole_tiles, split, strips)) return;
    if (RAW_SUMS) return write_sums(problem, sums, tile, strips);

    const Staging staging = {{shared_memory + warp_half() * TOKENS * Staging::ROW_BYTES},
                             tile.x, tile.y + warp_half() * HALF_FEATURES, tokens};
    stage<Epilogue>(staging, sums, scales);
    __syncthreads();  // Every warp has staged its part.
    staging.write_out<8>(problem, epilogue, 0);
}
