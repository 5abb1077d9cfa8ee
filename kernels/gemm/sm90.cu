// The Hopper main loop: wgmma and TMA. See epilogues.cuh for the formula. Compiled with TOKENS and STAGES.
//
// Tokens lie on wgmma's N side, which takes any multiple of 8, so the tile can be chosen to divide the work evenly
// among the multiprocessors. Blocks are persistent. The two of a cluster take the same weight rows, of which each
// loads half for both, and neighbouring runs of TOKENS tokens.
//
// The first warp loads. Warpgroups 1 and 2 each multiply two slabs by the tokens, round their half of the tile to 16
// bits, and stage it in shared memory, a row a token. The other three warps pass those rows through the epilogue and
// write them out during the next tile.
//
// Shared memory, 227 KiB: STAGES * (256 + TOKENS) * 128 bytes of ring, any scales, and the rest for staging.
// x and weight have 16-byte aligned rows; features is a multiple of 8.
#include "gemm/epilogues.cuh"
#include "primitives/wgmma.cuh"

constexpr int BARRIERS = SHARED_BYTES - 16 * STAGES;
constexpr int SLAB_BYTES = SLAB_ROWS * BOX_ROW_BYTES;
using Stages = Ring<STAGES, SLABS * SLAB_BYTES + TOKENS * BOX_ROW_BYTES, 0, BARRIERS>;

constexpr int LANES = HALF_FEATURES / 8, WRITERS = WARPGROUP - 32;
using Rows = StagedRows<LANES, Out>;
constexpr int TOKEN_SCALES = BARRIERS - (SCALED ? 2 * TOKENS * sizeof(float) : 0);
constexpr int ROOM = (TOKEN_SCALES - Stages::END) / (2 * Rows::ROW_BYTES) / 8 * 8;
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

// One half of a tile in shared memory.
struct Staging : Rows {
    int half;

    DEVICE explicit Staging(int half)
        : Rows{shared_memory + Stages::END + half * STAGED_ROWS * ROW_BYTES}, half(half) {}

    // The warpgroup of this half hands its rows to the writers, and they hand them back.
    DEVICE void hand_over() const { named_arrive(3 + half, WARPGROUP + WRITERS); }
    DEVICE void take_over() const { named_wait(3 + half, WARPGROUP + WRITERS); }
    DEVICE void hand_back() const { named_arrive(5 + half, WARPGROUP + WRITERS); }
    DEVICE void take_back() const { named_wait(5 + half, WARPGROUP + WRITERS); }

    // COUNT threads write out the tile's tokens from `begin` to `end`, with the loads of AT_ONCE passes in flight.
    // Rows past the end repeat the last one: their lanes must stay for the shuffles.
    template <int COUNT, int AT_ONCE>
    DEVICE void write_out(const Problem& problem, const Epilogue& epilogue, int2 tile, int begin, int end) const {
        const int me = thread() % COUNT, token = tile.x + cluster_rank() * TOKENS + begin;
        const int feature = tile.y + half * HALF_FEATURES + me % LANES * 8;
        const int rows = min(end - begin, problem.tokens - token);
        const bool normalises = epilogue.normalises(feature);
        const Fragment weights = normalises ? epilogue.weights_of(feature) : Fragment{};
        NO_UNROLL for (int first = 0; first < rows; first += AT_ONCE * COUNT / LANES) {
            const auto row = [&](int pass) { return first + (pass * COUNT + me) / LANES; };
            Packed<Out> x[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; ++i) x[i] = load_packed(at(min(row(i), rows - 1), me % LANES));
            if (normalises) {
                Fragment fetched[AT_ONCE];
                UNROLL for (int i = 0; i < AT_ONCE; ++i)
                    fetched[i] = epilogue.fetch(token + min(row(i), rows - 1), feature);
                UNROLL for (int i = 0; i < AT_ONCE; ++i) {
                    const float squares = lane_sum(sum_of_squares(x[i].unpack()), LANES);
                    x[i] = Packed<Out>::of(epilogue.apply(x[i].unpack(), squares, weights, fetched[i]));
                }
            }
            UNROLL for (int i = 0; i < AT_ONCE; ++i)
                if (row(i) < rows) problem.write(token + row(i), feature, x[i]);
        }
    }
};

// After a block's last tile its warpgroups have nothing else to do, so they write that one out themselves.
DEVICE void write_behind(const Problem& problem, const Epilogue& epilogue) {
    const Tiles tiles = tiles_of(problem);
    for (int index = cluster_index(); index + cluster_count() < tiles.count(); index += cluster_count())
        NO_UNROLL for (int half = 0; half < 2; ++half) {
            const Staging staging(half);
            staging.take_over();
            staging.write_out<WRITERS, 2>(problem, epilogue, tiles[index], TOKENS - STAGED_ROWS, TOKENS);
            staging.hand_back();
        }
}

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

// Returns this thread's part of eight tokens, from both slabs' accumulators.
template <typename E>
DEVICE Packed<Out, LANES / 2> rounded(const Sum* first, const Sum* second, const Scales& scales, float2 tokens) {
    Values<LANES / 2> x;
    UNROLL for (int i = 0; i < 4; ++i) {
        x[i] = first[i] * (i % 2 ? tokens.y : tokens.x) * scales.rows[0][i / 2];
        const float other = second[i] * (i % 2 ? tokens.y : tokens.x) * scales.rows[1][i / 2];
        if constexpr (E::GATED) x[i] = E::combine(x[i], other);
        else x[4 + i] = other;
    }
    return Packed<Out, LANES / 2>::of(x);
}

DEVICE void consume(int half, const Problem& problem, const Epilogue& epilogue) {
    Stages ring;
    const Tiles tiles = tiles_of(problem);
    const Staging staging(half);
    Sum first[TOKENS / 2], second[TOKENS / 2];

    for (int index = cluster_index(); index < tiles.count(); index += cluster_count()) {
        const int2 tile = tiles[index];
        const Scales scales(problem, tile, half);
        const auto multiply = [&](bool accumulate) {
            const u64 slabs = describe(ring.buffer() + 2 * half * SLAB_BYTES);
            const u64 tokens = describe(ring.buffer() + SLABS * SLAB_BYTES);
            ring.await();
            wgmma_begin();
            UNROLL for (int bytes = 0; bytes < BOX_ROW_BYTES; bytes += 32) {
                wgmma(first, advanced(slabs, bytes), advanced(tokens, bytes), accumulate || bytes);
                wgmma(second, advanced(slabs, SLAB_BYTES + bytes), advanced(tokens, bytes), accumulate || bytes);
            }
            wgmma_commit();
        };
        multiply(false);  // It is apart, so that the compiler knows the last tile's registers to be free.
        NO_UNROLL for (int k = BOX_COLUMNS; k < problem.depth; k += BOX_COLUMNS) {
            const Stages previous = ring;
            ring.advance();
            multiply(true);
            wgmma_await<1>();
            previous.release();
        }
        if (!RAW_SUMS && index >= cluster_count()) staging.take_back();
        wgmma_await<0>();
        pin(first), pin(second);
        ring.release();
        ring.advance();
        scales.share(half);
        if (RAW_SUMS) {
            const int token = tile.x + cluster_rank() * TOKENS + threadIdx.x % 4 * 2;
            const int feature = tile.y + half * HALF_FEATURES + accumulator_row();
            UNROLL for (int i = 0; i < TOKENS / 2; ++i) {
                problem.write_sum(token + i / 4 * 8 + i % 2, feature + i / 2 % 2 * 8, first[i]);
                problem.write_sum(token + i / 4 * 8 + i % 2, feature + i / 2 % 2 * 8 + SLAB_ROWS, second[i]);
            }
            continue;
        }

        named_wait(1 + half, WARPGROUP);  // Every warp has shared its scales.
        Packed<Out, LANES / 2> columns[TOKENS / 8];
        UNROLL for (int i = 0; i < TOKENS / 8; ++i) {
            columns[i] = rounded<Epilogue>(first + 4 * i, second + 4 * i, scales, Scales::of_tokens(half, 8 * i));
            pin(columns[i].words);
        }
        // If the tile does not fit, it is staged in rounds, the short one first, and only the last is deferred.
        UNROLL for (int end = (TOKENS - 1) % STAGED_ROWS + 1; end <= TOKENS; end += STAGED_ROWS) {
            const int begin = end > STAGED_ROWS ? end - STAGED_ROWS : 0;
            if (begin) named_wait(1 + half, WARPGROUP);  // Every warp has read the rows staged before.
            UNROLL for (int row = 0; row < STAGED_ROWS; row += 8)
                if (begin + row < end) stage_columns(staging, row, columns[(begin + row) / 8]);
            if (end == TOKENS && index + cluster_count() < tiles.count()) {
                staging.hand_over();
            } else {
                named_wait(1 + half, WARPGROUP);  // Every warp has staged its features.
                staging.write_out<WARPGROUP, 3>(problem, epilogue, tile, begin, end);
            }
        }
    }
}

extern "C" __global__ void __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, 1)
ENTRY(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const Problem problem,
      const Epilogue epilogue) {
    if (threadIdx.x == 0) prefetch(x), prefetch(weight), Stages::init(8);
    publish_barriers();
    await_previous_kernel();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
        shrink_registers<72>();
        if (threadIdx.x == 0) produce(x, weight, problem);
        else if (!RAW_SUMS && threadIdx.x >= 32) write_behind(problem, epilogue);
    } else {
        grow_registers<216>();
        consume(warpgroup - 1, problem, epilogue);
    }
    cluster_sync();  // A block's barriers must outlive the other block's arrivals.
}
