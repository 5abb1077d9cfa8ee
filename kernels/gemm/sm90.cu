// The Hopper main loop: wgmma and TMA. See epilogues.cuh for the formula. Compiled with TOKENS and STAGES.
//
// Tokens lie on wgmma's N side, which takes any multiple of 8, so the tile can be chosen to divide the work evenly
// among the multiprocessors. Blocks are persistent. The two blocks of a cluster take neighbouring runs of TOKENS tokens
// and the same weight rows. Each loads half of those rows, and broadcasts them to both.
//
// The first warp loads. Warpgroups 1 and 2 each multiply two slabs by the tokens, round their half of the tile to 16
// bits, and stage it in shared memory as one row for each token. Warps 1 to 3 pass those rows through the epilogue and
// write them out during the next tile. Rows that do not fit wait in registers until halfway through that tile.
//
// Shared memory, 227 KiB: STAGES * (256 + TOKENS) * 128 bytes of ring, any scales, and the rest for staging.
// x and weight have 16-byte aligned rows; features is a multiple of 8.
#include "gemm/epilogues.cuh"
#include "primitives/wgmma.cuh"

constexpr int BARRIERS = SHARED_BYTES - 16 * STAGES;
constexpr int SLAB_BYTES = SLAB_ROWS * BOX_ROW_BYTES;
using Stages = Ring<STAGES, SLABS * SLAB_BYTES + TOKENS * BOX_ROW_BYTES, 0, BARRIERS>;

constexpr int LANES = HALF_FEATURES / 8, CONSUMERS = 2 * WARPGROUP, WRITERS = WARPGROUP - 32;
using Rows = StagedRows<LANES, Out>;
constexpr int TOKEN_SCALES = BARRIERS - (SCALED ? 2 * TOKENS * sizeof(float) : 0);
static_assert(THREADS == WARPGROUP + CONSUMERS, "one warpgroup loads, and two multiply");

// A finished tile has one row for each token. In order, its rows are:
//   early   these fit nowhere, so they are written out at once, while the tensor cores wait
//   staged  these go to shared memory
//   held    these wait in registers. A tile has MAX_TOKENS - TOKENS registers to spare, and each holds two rows.
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int STAGED_ROWS = smaller(TOKENS, (TOKEN_SCALES - Stages::END) / (2 * Rows::ROW_BYTES) / 8 * 8);
constexpr int HELD_ROWS = smaller(smaller(TOKENS - STAGED_ROWS, STAGED_ROWS), 2 * (MAX_TOKENS - TOKENS));
constexpr int EARLY_ROWS = TOKENS - STAGED_ROWS - HELD_ROWS;
static_assert(EARLY_ROWS <= STAGED_ROWS, "the ring leaves too little room for staging");

// The tokens from `begin` to `end` of a tile, which are staged from row `row` on.
struct Round {
    int begin, end, row;
};
// If rows are held, the writers take a tile in two rounds. The held rows come last in the second round, and are staged
// in the room that the first round has freed.
constexpr int FIRST_ROWS = HELD_ROWS ? (STAGED_ROWS + HELD_ROWS) / 16 * 8 : STAGED_ROWS;
constexpr Round FIRST_ROUND = {EARLY_ROWS, EARLY_ROWS + FIRST_ROWS, STAGED_ROWS - FIRST_ROWS};
constexpr Round SECOND_ROUND = {FIRST_ROUND.end, TOKENS, 0};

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
};

// COUNT threads pass a round through the epilogue, and write it out. What a token needs from global memory queues
// behind the ring's copies, so it is fetched a pass ahead, and once for both halves.
template <int COUNT>
DEVICE void write_out(const Problem& problem, const Epilogue& epilogue, int2 tile, Round round) {
    constexpr int ROWS_AT_ONCE = COUNT / LANES;
    const u32 me = thread() % COUNT;
    const int token = tile.x + cluster_rank() * TOKENS + round.begin, feature = tile.y + me % LANES * 8;
    const int rows = min(round.end - round.begin, problem.tokens - token);
    const bool normalises[2] = {epilogue.normalises(tile.y), epilogue.normalises(tile.y + HALF_FEATURES)};
    Fragment weights[2] = {}, fetched = {};
    UNROLL for (int half = 0; half < 2; ++half)
        if (normalises[half]) weights[half] = epilogue.weights_of(feature + half * HALF_FEATURES);
    const auto fetch = [&](int row) {
        if (normalises[0] && row < rows) fetched = epilogue.fetch(token + row, feature);
    };

    fetch(me / LANES);
    NO_UNROLL for (int first = 0; first < rows; first += ROWS_AT_ONCE) {
        // Rows past the end repeat the last one, since the shuffles need the whole warp.
        const int row = first + me / LANES, staged = round.row + min(row, rows - 1);
        Packed<Out> x[2];
        UNROLL for (int half = 0; half < 2; ++half) x[half] = load_packed(Staging(half).at(staged, me % LANES));
        if (normalises[0]) {
            const Values<2> own = {sum_of_squares(x[0].unpack()), sum_of_squares(x[1].unpack())};
            const Values<2> squares = lane_sum(own, LANES);
            UNROLL for (int half = 0; half < 2; ++half)
                if (normalises[half])
                    x[half] = Packed<Out>::of(epilogue.apply(x[half].unpack(), squares[half], weights[half], fetched));
        }
        fetch(row + ROWS_AT_ONCE);
        UNROLL for (int half = 0; half < 2; ++half)
            if (row < rows) problem.write(token + row, feature + half * HALF_FEATURES, x[half]);
    }
}

// After a block's last tile its warpgroups have nothing else to do, so they write that one out themselves.
DEVICE void write_behind(const Problem& problem, const Epilogue& epilogue) {
    const Tiles tiles = tiles_of(problem);
    for (int index = cluster_index(); index + cluster_count() < tiles.count(); index += cluster_count())
        NO_UNROLL for (int round = 0; round < (HELD_ROWS ? 2 : 1); ++round) {
            UNROLL for (int half = 0; half < 2; ++half) Staging(half).take_over();
            write_out<WRITERS>(problem, epilogue, tiles[index], round ? SECOND_ROUND : FIRST_ROUND);
            UNROLL for (int half = 0; half < 2; ++half) Staging(half).hand_back();
        }
}

// A tile's scales are loaded before its products. The tokens' scales reach other threads through shared memory.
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
    Packed<Out, LANES / 2> columns[TOKENS / 8];  // Only the entries of held rows are used during the next tile.
    const auto stage = [&](Round round) {
        UNROLL for (int i = 0; i < STAGED_ROWS; i += 8)
            if (round.begin + i < round.end) stage_columns(staging, round.row + i, columns[(round.begin + i) / 8]);
    };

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
        multiply(false);  // Outside the loop, this tells the compiler that the previous tile's sums are dead.
        int k = BOX_COLUMNS;
        const auto multiply_until = [&](int end) {
            NO_UNROLL for (; k < end; k += BOX_COLUMNS) {
                const Stages previous = ring;
                ring.advance();
                multiply(true);
                wgmma_await<1>();
                previous.release();
            }
        };
        if (!RAW_SUMS && HELD_ROWS && index >= cluster_count()) {
            multiply_until(problem.depth / 2);  // Any later, and the second round would hold up the next tile.
            staging.take_back();
            stage({TOKENS - HELD_ROWS, TOKENS, FIRST_ROUND.row});
            staging.hand_over();
        }
        multiply_until(problem.depth);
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
        UNROLL for (int i = 0; i < TOKENS / 8; ++i) {
            columns[i] = rounded<Epilogue>(first + 4 * i, second + 4 * i, scales, Scales::of_tokens(half, 8 * i));
            pin(columns[i].words);
        }
        const auto write_now = [&](int begin, int end) {
            if (begin == end) return;
            stage({begin, end, 0});
            named_wait(7, CONSUMERS);  // Every warp has staged its features.
            write_out<CONSUMERS>(problem, epilogue, tile, {begin, end, 0});
            named_wait(7, CONSUMERS);  // Every warp has read the rows.
        };
        write_now(0, EARLY_ROWS);
        if (index + cluster_count() < tiles.count()) {
            stage(FIRST_ROUND);
            stage({SECOND_ROUND.begin, TOKENS - HELD_ROWS, SECOND_ROUND.row});
            staging.hand_over();
        } else {
            write_now(EARLY_ROWS, TOKENS - HELD_ROWS);
            write_now(TOKENS - HELD_ROWS, TOKENS);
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
        if (!RAW_SUMS && warp_index() > 0) write_behind(problem, epilogue);
        else if (threadIdx.x == 0) produce(x, weight, problem);
    } else {
        grow_registers<216>();
        consume(warpgroup - 1, problem, epilogue);
    }
    cluster_sync();  // A block's barriers must outlive the other block's arrivals.
}
