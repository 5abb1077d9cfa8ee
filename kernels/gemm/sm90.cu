// The Hopper main loop: wgmma and TMA. See epilogues.cuh for the formula. Compiled with TOKENS and STAGES.
//
// Tokens lie on wgmma's N side, which takes any multiple of 8, so the tile can be chosen to divide the work evenly
// among the multiprocessors. Blocks are persistent. The two of a cluster take the same weight rows, of which each
// loads half for both, and neighbouring runs of TOKENS tokens.
//
// Warpgroup 0 loads. Warpgroups 1 and 2 each multiply two slabs by the tokens, and stage their half of the tile.
// They write it out during the next tile, a pass at a time, while the tensor cores are busy.
//
// Shared memory, 227 KiB: STAGES * (256 + TOKENS) * 128 bytes of ring, any scales, and the rest for staging.
// x and weight have 16-byte aligned rows; features is a multiple of 8.
#include "gemm/epilogues.cuh"
#include "primitives/wgmma.cuh"

constexpr int BARRIERS = SHARED_BYTES - 16 * STAGES;
constexpr int SLAB_BYTES = SLAB_ROWS * BOX_ROW_BYTES;
using Stages = Ring<STAGES, SLABS * SLAB_BYTES + TOKENS * BOX_ROW_BYTES, 0, BARRIERS>;

constexpr int TOKEN_SCALES = BARRIERS - (SCALED ? 2 * TOKENS * sizeof(float) : 0);
constexpr int ROOM = (TOKEN_SCALES - Stages::END) / (2 * Staging::ROW_BYTES) / 8 * 8;
constexpr int STAGED_ROWS = ROOM < TOKENS ? ROOM : TOKENS;
static_assert(THREADS == 3 * WARPGROUP, "one warpgroup loads, and two multiply");
static_assert(STAGED_ROWS >= 8, "the ring leaves no room for staging");

DEVICE Tiles tiles_of(const Problem& problem) {
    return {problem, CLUSTER * TOKENS, ceil_div(problem.tokens, CLUSTER * TOKENS)};
}

DEVICE void produce(const TensorMap& x, const TensorMap& weight, const Problem& problem) {
    Stages ring;
    const Tiles tiles = tiles_of(problem);
    for (int index = cluster_index(); index < tiles.count(); index += cluster_count()) {
        const int2 tile = tiles[index];
        for (int k = 0; k < problem.depth; k += BOX_COLUMNS, ring.advance()) {
            ring.claim();
            UNROLL for (int i = 0; i < SLABS / CLUSTER; ++i) {
                const int slab = cluster_rank() * (SLABS / CLUSTER) + i, row = slab_row(problem, tile.y, slab);
                broadcast_box(ring.buffer() + slab * SLAB_BYTES, weight, row, k, ring.filled());
            }
            load_box(ring.buffer() + SLABS * SLAB_BYTES, x, tile.x + cluster_rank() * TOKENS, k, ring.filled());
        }
    }
}

// Staged rows that are still to be written out.
struct Backlog {
    Staging staging;
    int done = 0;
    Epilogue::Fetched next;

    DEVICE void fetch(const Epilogue& epilogue) {
        if (done < staging.rows) next = staging.fetch(epilogue, done);
    }
    // One pass. What the next one needs is fetched a step ahead.
    DEVICE void work(const Problem& problem, const Epilogue& epilogue) {
        if (done >= staging.rows) return;
        staging.write_pass(problem, epilogue, done, next);
        done += Staging::PASS_ROWS;
        fetch(epilogue);
    }
    DEVICE void finish(const Problem& problem, const Epilogue& epilogue) {
        staging.write_out<TOKENS <= 160 ? 3 : 1>(problem, epilogue, done);
    }
};

// A tile's scales are loaded before its products. The tokens' reach the threads that need them through shared memory.
struct Scales {
    float rows[2][2], tokens[2];

    DEVICE static float* shared(int half) {
        return reinterpret_cast<float*>(shared_memory + TOKEN_SCALES) + half * TOKENS;
    }
    DEVICE Scales(const Problem& problem, int2 tile, int half) {
        UNROLL for (int i = 0; i < 4; ++i)
            rows[i / 2][i % 2] =
                row_scale(problem, slab_row(problem, tile.y, 2 * half + i / 2) + accumulator_row() + i % 2 * 8, i / 2);
        UNROLL for (int i = 0; i < 2; ++i)
            tokens[i] = token_scale(problem, tile.x + cluster_rank() * TOKENS + threadIdx.x % WARPGROUP * 2 + i);
    }
    DEVICE void share(int half) const {
        if (SCALED && threadIdx.x % WARPGROUP < TOKENS / 2)
            reinterpret_cast<float2*>(shared(half))[threadIdx.x % WARPGROUP] = {tokens[0], tokens[1]};
    }
    DEVICE static float2 of_tokens(int half, int first) {
        return SCALED ? reinterpret_cast<const float2*>(shared(half) + first)[threadIdx.x % 4] : float2{1, 1};
    }
};

// Eight tokens of both slabs' accumulators become the staged rows from `row` on.
template <typename E, typename Rows>
DEVICE void stage(const Rows& staging, int row, const Sum* first, const Sum* second, const Scales& scales,
                  float2 tokens) {
    float a[4], b[4];
    UNROLL for (int i = 0; i < 4; ++i) {
        a[i] = first[i] * (i % 2 ? tokens.y : tokens.x) * scales.rows[0][i / 2];
        b[i] = second[i] * (i % 2 ? tokens.y : tokens.x) * scales.rows[1][i / 2];
    }
    if constexpr (E::GATED) {
        float joined[4];
        UNROLL for (int i = 0; i < 4; ++i) joined[i] = E::combine(a[i], b[i]);
        stage_columns(staging, row, joined);
    } else {
        stage_columns(staging, row, a, b);
    }
}

DEVICE void consume(int half, const Problem& problem, const Epilogue& epilogue) {
    Stages ring;
    const Tiles tiles = tiles_of(problem);
    Backlog backlog = {{{shared_memory + Stages::END + half * STAGED_ROWS * Staging::ROW_BYTES}}};
    Sum first[TOKENS / 2], second[TOKENS / 2];

    for (int index = cluster_index(); index < tiles.count(); index += cluster_count()) {
        const Scales scales(problem, tiles[index], half);
        Stages previous = ring;
        for (int k = 0; k < problem.depth; k += BOX_COLUMNS) {
            const u64 slabs = describe(ring.buffer() + 2 * half * SLAB_BYTES);
            const u64 tokens = describe(ring.buffer() + SLABS * SLAB_BYTES);
            ring.await();
            wgmma_begin();
            UNROLL for (int bytes = 0; bytes < BOX_ROW_BYTES; bytes += 32) {
                wgmma(first, advanced(slabs, bytes), advanced(tokens, bytes), k || bytes);
                wgmma(second, advanced(slabs, SLAB_BYTES + bytes), advanced(tokens, bytes), k || bytes);
            }
            wgmma_commit();
            wgmma_await<1>();
            if (k) previous.release();
            previous = ring;
            ring.advance();
            // The halves take turns, so that one keeps the tensor cores busy.
            if (k / BOX_COLUMNS % 2 == half) backlog.work(problem, epilogue);
        }
        const int2 tile = tiles[index];
        wgmma_await<0>();
        pin(first), pin(second);
        previous.release();
        scales.share(half);
        if (RAW_SUMS) {
            const int token = tile.x + cluster_rank() * TOKENS + threadIdx.x % 4 * 2;
            const int feature = tile.y + half * HALF_FEATURES + accumulator_row();
            UNROLL for (int i = 0; i < TOKENS / 2; ++i) {
                problem.write_sum(token + i / 4 * 8 + i % 2, feature + i / 2 % 2 * 8, first[i]);
                problem.write_sum(token + i / 4 * 8 + i % 2, feature + i / 2 % 2 * 8 + SLAB_ROWS, second[i]);
            }
        }

        // If the tile does not fit, it is staged in rounds, the short one first, and only the last is deferred.
        UNROLL for (int end = (TOKENS - 1) % STAGED_ROWS + 1; !RAW_SUMS && end <= TOKENS; end += STAGED_ROWS) {
            const int begin = end > STAGED_ROWS ? end - STAGED_ROWS : 0;
            backlog.finish(problem, epilogue);
            named_wait(1 + half, WARPGROUP);  // Every warp has read the rows staged before, and shared its scales.
            UNROLL for (int row = 0; row < STAGED_ROWS; row += 8)
                if (begin + row < end)
                    stage<Epilogue>(backlog.staging, row, first + (begin + row) / 2, second + (begin + row) / 2,
                                    scales, Scales::of_tokens(half, begin + row));
            named_wait(1 + half, WARPGROUP);  // Every warp has staged its features.
            const int token = tile.x + cluster_rank() * TOKENS + begin;
            backlog.staging = {{backlog.staging.memory}, token, tile.y + half * HALF_FEATURES,
                               min(end - begin, problem.tokens - token)};
            backlog.done = 0;
        }
        backlog.next = {};
        backlog.fetch(epilogue);
    }
    backlog.finish(problem, epilogue);
}

extern "C" __global__ void __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, 1)
ENTRY(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const Problem problem,
      const Epilogue epilogue) {
    if (threadIdx.x == 0) prefetch(x), prefetch(weight), Stages::init(8);
    publish_barriers();
    await_previous_kernel();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
        shrink_registers<40>();
        if (threadIdx.x == 0) produce(x, weight, problem);
    } else {
        grow_registers<232>();
        consume(warpgroup - 1, problem, epilogue);
    }
    cluster_sync();  // A block's barriers must outlive the other block's arrivals.
}
