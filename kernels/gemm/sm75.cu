// The main loop for SM75 and later, on mma.sync. See epilogues.cuh for the formula.
//
// A tile has up to four strips of STRIP tokens, and advances by 64 bytes along the depth. All eight warps both copy and
// multiply. A warp has 16 tokens of each strip, and the same 32 rows of both slabs of one half. Rows are copied in an
// order that leaves each thread with whole fragments, which it writes from its registers.
//
// A block computes one tile of every whole wave, and starts the next tile's copies before this tile's epilogue. SM75
// has too few registers for that, so there each block has one job. A tile multiplies only the strips that it has. The
// short tiles, which hold the last tokens, are scheduled last to fill the gaps.
//
// The last wave's tiles, or only the short ones, may be split along the depth. Each of their blocks leaves its sums in
// global memory, and the last to finish adds them up in a fixed order, so the result never depends on timing.
//
// Shared memory: stages of (128 + 256) rows of 64 bytes, and 2 KiB of squares. There are four stages; SM75 has two.
// x and weight have rows of whole, aligned runs of 16 bytes. features is a multiple of 8.
#include "gemm/epilogues.cuh"
#include "primitives/mma.cuh"

constexpr int TOKENS = STRIPS * STRIP, STAGES = HAS_ASYNC_COPIES ? 4 : 2;
constexpr int STEP = STEP_BYTES / sizeof(Operand), STAGE_BYTES = (TOKENS + SLABS * SLAB_ROWS) * STEP_BYTES;
constexpr int COPY_ROWS = 64, TOKEN_COPIES = TOKENS / COPY_ROWS, COPIES = TOKEN_COPIES + SLABS;
static_assert(STRIP == 32 && STRIPS == 4 && STEP_BYTES == 64 && THREADS == 256, "the tile is as the contract says");
static_assert(STAGES * STAGE_BYTES + 8 * THREADS <= (HAS_ASYNC_COPIES ? SHARED_BYTES : SM75_SHARED_BYTES),
              "the stages and the squares must fit");

using Run = Packed<u8, 16>;
constexpr int STEP_RUNS = STEP_BYTES / sizeof(Run);
constexpr int LAP_RUNS = STAGES * STEP_RUNS;  // A lap has one step for each stage.
using Sums = Sum[STRIPS][8][4];
struct alignas(16) FourSums {
    Sum values[4];
};

struct Schedule {
    FourSums* partials;  // Its shape is [split tiles, splits, STRIPS, 8, THREADS].
    int* arrivals;  // Each split tile counts its finished blocks here, from 0.
    int height;  // The tokens of a tile, in whole strips.
    int full_rows;  // The number of rows of tiles that have the full height.
    int whole_tiles;  // The number of tiles before the first one that is split.
    int splits;
    int wave, whole_waves;  // The first `wave` blocks take `whole_waves` jobs each, and other blocks take one.
};

// A whole tile, or one split of a tile.
struct Job {
    int2 tile;
    int strips, first_lap, end_lap;

    DEVICE Job(int number, const Problem& problem, const Schedule& schedule)
        : first_lap(0), end_lap(ceil_div(problem.depth, STAGES * STEP)) {
        int index = number;
        if (number >= schedule.whole_tiles) {
            const int split = (number - schedule.whole_tiles) % schedule.splits;
            index = schedule.whole_tiles + (number - schedule.whole_tiles) / schedule.splits;
            first_lap = end_lap * split / schedule.splits, end_lap = end_lap * (split + 1) / schedule.splits;
        }
        const Tiles full(problem, schedule.height, schedule.full_rows);
        tile = index < full.count() ? full[index]
                                    : int2{full.rows * schedule.height, (index - full.count()) * TILE_FEATURES};
        strips = ceil_div(min(schedule.height, problem.tokens - tile.x), STRIP);
    }
};

struct Matrix {
    const u8* data;
    u32 row_bytes;

    DEVICE const Run* at(u32 row, int run) const {
        return reinterpret_cast<const Run*>(data + u64(row) * row_bytes) + run;
    }
};

// The swizzle puts the eight rows that ldmatrix reads together into different banks.
DEVICE u32 offset_of(u32 row, u32 fragment) { return row * STEP_BYTES + (fragment ^ row / 2 % 4) * 16; }

DEVICE u32 stage_of(int step) { return u32(step) % STAGES * STAGE_BYTES; }

// Brings the operands of each step into shared memory. A thread copies 16 bytes of every 64th row.
struct Copier {
    const Run* sources[COPIES];
    u32 first_target;
    int runs, my_runs;  // The runs left in each row, counted from the block's first run and from this thread's.
    Run on_the_way[COPIES];  // SM75 has to pass them through registers.

    // Starts the first copies. Rows past the end repeat the last one; their products are never written.
    DEVICE Copier(Matrix x, Matrix weight, const Problem& problem, const Job& job) {
        const int me = thread(), row = me / 4, weight_rows = problem.features * (Epilogue::GATED ? 2 : 1);
        // Within each 32 rows, row 8n + 2c + e holds feature 8c + 2n + e, for n and c from 0 to 3 and e of 0 or 1.
        const int feature = row & 33 | row >> 2 & 6 | (row & 6) << 2;
        const int first_run = job.first_lap * LAP_RUNS, run = first_run + me % STEP_RUNS;
        UNROLL for (int i = 0; i < TOKEN_COPIES; ++i)
            sources[i] = x.at(min(job.tile.x + COPY_ROWS * i + row, problem.tokens - 1), run);
        UNROLL for (int i = 0; i < SLABS; ++i)
            sources[TOKEN_COPIES + i] =
                weight.at(min(slab_row(problem, job.tile.y, i) + feature, weight_rows - 1), run);
        runs = min(job.end_lap * LAP_RUNS, problem.depth / (STEP / STEP_RUNS)) - first_run;
        my_runs = runs - me % STEP_RUNS, first_target = offset_of(row, me % STEP_RUNS);
        UNROLL for (int step = 0; step < STAGES - 1; ++step) start(step, job.strips);
    }
    // Steps count from the start of a lap, so that every offset is a constant.
    DEVICE void next_lap() {
        UNROLL for (const Run*& source : sources) source += LAP_RUNS;
        runs -= LAP_RUNS, my_runs -= LAP_RUNS;
    }
    DEVICE static bool is_needed(int copy, int strips) {
        return copy >= TOKEN_COPIES || copy * COPY_ROWS < strips * STRIP;
    }
    DEVICE u32 target(int step, int copy) const {
        return first_target + stage_of(step) + copy * COPY_ROWS * STEP_BYTES;
    }
    DEVICE void start(int step, int strips) {
        const bool valid = step * STEP_RUNS < my_runs;
        UNROLL for (int i = 0; i < COPIES; ++i) {
            if (!is_needed(i, strips)) continue;
            const Run* from = sources[i] + step * STEP_RUNS;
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
        __syncthreads();  // By now every warp has the previous step in registers, so its stage can be overwritten.
    }
};

DEVICE int warp_half(u32 thread) { return thread / 128; }
DEVICE int warp_token(u32 thread) { return thread / 32 % 2 * 16; }  // The offset within each strip.
DEVICE int warp_row(u32 thread) { return thread / 64 % 2 * 32; }  // The offset within each slab.

// A warp's operands for 32 bytes of depth.
template <int TILE_STRIPS>
struct Operands {
    u32 tokens[TILE_STRIPS][4], weights[4][4], token_at, weight_at;

    DEVICE explicit Operands(int fragment) {
        const u32 me = thread(), lane = me % 32, first_row = TOKENS + 2 * warp_half(me) * SLAB_ROWS + warp_row(me);
        token_at = weight_at = shared_address(shared_memory);
        token_at += offset_of(warp_token(me) + lane % 16, fragment + lane / 16);
        weight_at += offset_of(first_row + lane % 8 + lane / 16 * 8, fragment + lane / 8 % 2);
    }
    DEVICE void load(int step) {
        UNROLL for (int i = 0; i < 4; ++i) {
            if (i < TILE_STRIPS) load_matrices(tokens[i], token_at + stage_of(step) + i * STRIP * STEP_BYTES);
            load_matrices(weights[i], weight_at + stage_of(step) + (i / 2 * SLAB_ROWS + i % 2 * 16) * STEP_BYTES);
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
    copier.await(0, TILE_STRIPS);
    Operands<TILE_STRIPS> even(0), odd(2);
    even.load(0);
    NO_UNROLL for (; copier.runs > 0; copier.next_lap())
        #pragma unroll (HAS_ASYNC_COPIES ? STAGES : 1)  // SM75 has no registers for steps that overlap.
        for (int step = 0; step < STAGES; ++step) {
            odd.load(step);
            if (HAS_ASYNC_COPIES) copier.start(step + STAGES - 1, TILE_STRIPS);
            even.multiply(sums);
            copier.await(step + 1, TILE_STRIPS);
            even.load(step + 1);
            odd.multiply(sums);
        }
    if (HAS_ASYNC_COPIES) await_copies<0>();
    __syncthreads();  // Every copy into the stages, and every read of them, has ended.
}

// Returns whether this block is the last of its tile to finish. It then has the whole sums.
DEVICE bool join_splits(Sums& sums, const Schedule& schedule, int number, int strips) {
    const int split_tile = (number - schedule.whole_tiles) / schedule.splits;
    const int split = (number - schedule.whole_tiles) % schedule.splits;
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

// A thread has two tokens in each strip, and for each of those tokens one fragment of each of its two slabs.
constexpr int MY_TOKENS = 2 * STRIPS;
struct Place {
    int first_token, first_feature, strips;

    DEVICE Place(const Job& job, u32 thread)
        : first_token(job.tile.x + warp_token(thread) + thread % 32 / 4),
          first_feature(job.tile.y + warp_half(thread) * HALF_FEATURES + warp_row(thread) + thread % 4 * 8),
          strips(job.strips) {}
    DEVICE bool has(int t) const { return t / 2 < strips; }
    DEVICE int token(int t) const { return first_token + t / 2 * STRIP + t % 2 * 8; }
    DEVICE int feature(int slab) const { return first_feature + slab * SLAB_ROWS; }
};
DEVICE Sum my_sum(const Sums& sums, int t, int slab, int i) { return sums[t / 2][4 * slab + i / 2][t % 2 * 2 + i % 2]; }

DEVICE void write_sums(const Problem& problem, Place place, const Sums& sums) {
    UNROLL for (int t = 0; t < MY_TOKENS; ++t)
        UNROLL for (int i = 0; i < 16; ++i)
            if (place.has(t))
                problem.write_sum(place.token(t), place.feature(i / 8) + i % 8, my_sum(sums, t, i / 8, i % 8));
}

// The scales of a warp's 64 rows and 64 tokens, two of each to a lane. From SM80 on they are loaded before the loop.
struct Scales {
    float rows[2], tokens[2];

    DEVICE void load(const Problem& problem, int2 tile) {
        const int lane = thread() % 32;
        UNROLL for (int i = 0; i < 2; ++i) {
            rows[i] = row_scale(
                problem, slab_row(problem, tile.y, 2 * warp_half(thread()) + i) + warp_row(thread()) + lane, i);
            tokens[i] = token_scale(problem, tile.x + (2 * i + lane / 16) * STRIP + warp_token(thread()) + lane % 16);
        }
    }
    DEVICE static float of_lane(float scale, int lane) { return SCALED ? __shfl_sync(0xffffffff, scale, lane) : scale; }
};

// A thread's products, rounded. `squares` has its part of each token's sum of squares.
template <typename E>
struct Products {
    static constexpr int FRAGMENTS = E::GATED ? 1 : 2;
    Packed<Out> of[MY_TOKENS][FRAGMENTS];
    Fragment squares;

    DEVICE Products(const Sums& sums, const Scales& scales) {
        const int lane = thread() % 32;
        float rows[16];
        UNROLL for (int i = 0; i < 16; ++i) rows[i] = Scales::of_lane(scales.rows[i / 8], lane % 4 * 8 + i % 8);
        UNROLL for (int t = 0; t < MY_TOKENS; ++t) {
            const float scale = Scales::of_lane(scales.tokens[t / 4], t % 4 * 8 + lane / 4);
            Fragment x[2];
            UNROLL for (int i = 0; i < 16; ++i) x[i / 8][i % 8] = my_sum(sums, t, i / 8, i % 8) * scale * rows[i];
            if constexpr (E::GATED) UNROLL for (int i = 0; i < 8; ++i) x[0][i] = E::combine(x[0][i], x[1][i]);
            UNROLL for (int slab = 0; slab < FRAGMENTS; ++slab) of[t][slab] = Packed<Out>::of(x[slab]);
            squares[t] = sum_of_squares(x[0]) + sum_of_squares(x[1]);
        }
    }

    DEVICE void write(const Problem& problem, Place place) const {
        UNROLL for (int t = 0; t < MY_TOKENS; ++t)
            UNROLL for (int slab = 0; slab < FRAGMENTS; ++slab)
                if (place.has(t)) problem.write(place.token(t), place.feature(slab), of[t][slab]);
    }

    // A head is spread over four lanes of two warps, which swap their sums of squares through shared memory.
    DEVICE void write_normalised(const Problem& problem, const Epilogue& epilogue, Place place) {
        constexpr int AHEAD = HAS_ASYNC_COPIES ? 6 : 4;
        const auto fetch = [&](int i) {
            const int token = min(place.token(i / FRAGMENTS), problem.tokens - 1);
            return epilogue.fetch(token, place.feature(i % FRAGMENTS));
        };
        Fragment weights[FRAGMENTS], fetched[AHEAD];
        UNROLL for (int slab = 0; slab < FRAGMENTS; ++slab) weights[slab] = epilogue.weights_of(place.feature(slab));
        UNROLL for (int i = 0; i < AHEAD; ++i) fetched[i] = fetch(i);

        auto* shared = reinterpret_cast<Fragment*>(shared_memory + STAGES * STAGE_BYTES);
        UNROLL for (float& part : squares.values) part = lane_sum(part, 4);
        if (thread() % 4 == 0) store(shared[thread() / 4].values, squares);
        named_wait(1 + warp_half(thread()), THREADS / 2);  // The other warp's squares are there.
        squares += load(shared[(thread() ^ 64) / 4].values);

        UNROLL for (int i = 0; i < MY_TOKENS * FRAGMENTS; ++i) {
            const int t = i / FRAGMENTS, slab = i % FRAGMENTS;
            const Fragment x = epilogue.apply(of[t][slab].unpack(), squares[t], weights[slab], fetched[i % AHEAD]);
            if (i + AHEAD < MY_TOKENS * FRAGMENTS) fetched[i % AHEAD] = fetch(i + AHEAD);
            if (place.has(t)) problem.write(place.token(t), place.feature(slab), Packed<Out>::of(x));
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
ENTRY(const Matrix x, const Matrix weight, const Problem problem, const Schedule schedule, const Epilogue epilogue) {
    const int in_waves = schedule.wave * schedule.whole_waves;
    int number = blockIdx.x < schedule.wave ? blockIdx.x : blockIdx.x - schedule.wave + in_waves;
    Job next(number, problem, schedule);
    await_previous_kernel();

    Copier copier(x, weight, problem, next);
    for (bool stays = true; stays;) {
        const Job job = next;
        Scales scales;
        if (HAS_ASYNC_COPIES) scales.load(problem, job.tile);
        Sums sums = {};
        if (job.strips == 4) main_loop<4>(sums, copier);
        else if (job.strips == 3) main_loop<3>(sums, copier);
        else if (job.strips == 2) main_loop<2>(sums, copier);
        else main_loop<1>(sums, copier);
        if (number >= schedule.whole_tiles && !join_splits(sums, schedule, number, job.strips)) return;
        number += schedule.wave;
        stays = HAS_ASYNC_COPIES && number < in_waves;
        if (stays) {
            next = Job(number, problem, schedule);
            copier = Copier(x, weight, problem, next);
        }
        if (!HAS_ASYNC_COPIES) scales.load(problem, job.tile);
        const Place place(job, thread());
        Products<Epilogue> products(sums, scales);
        if (RAW_SUMS) write_sums(problem, place, sums);
        else if (epilogue.normalises(place.feature(0))) products.write_normalised(problem, epilogue, place);
        else products.write(problem, place);
    }
}
