// out = softmax(q * k^T / sqrt(128)) * v for each head, unmasked, on Hopper. The softmax is taken online, in FP32.
//
// q, k, v: [tokens, heads * 128] of OPERAND with 16-byte aligned rows, such as a QKV product's thirds; out is dense.
//
// Blocks are persistent, and take 192 or 128 queries of one head at a time, as schedule.cuh assigns them. The two
// blocks of a cluster share the head. Each loads half of every run of KEYS keys or values for both. Warpgroup 0 loads.
// Warpgroups 1 to 3 have 64 queries each, and take turns on the tensor cores.
//
// Shared memory, 217 KiB: queries 48, a ring of keys and values 144, output staging 24, barriers.
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "primitives/wgmma.cuh"

constexpr int CONSUMERS = QUERIES / 64;
constexpr int QUERY_BOX_BYTES = 64 * BOX_ROW_BYTES, KEY_BOX_BYTES = KEYS * BOX_ROW_BYTES;
constexpr int WARP_STAGING_BYTES = 16 * BOX_ROW_BYTES;
constexpr float LOG2_SCALE = LOG2_E / 11.313708498984761f;  // sqrt(HEAD_DIM)
constexpr int BARRIERS = SHARED_BYTES - 1024;
// Each warpgroup has a slot of its own, so that its next queries load while the others finish.
using QueryRing = Ring<CONSUMERS, 2 * QUERY_BOX_BYTES, 0, BARRIERS>;
// A slot holds what one turn needs: a run of keys, then the values of the run before it.
using TurnRing = Ring<3, 4 * KEY_BOX_BYTES, QueryRing::END, BARRIERS + 16 * CONSUMERS>;
static_assert(TurnRing::END + 4 * CONSUMERS * WARP_STAGING_BYTES <= BARRIERS, "staging must end before the barriers");
static_assert(CONSUMERS == 3 && THREADS == 4 * WARPGROUP, "one warpgroup loads, and three have 64 queries each");
static_assert(HEAD_DIM == CLUSTER * BOX_COLUMNS, "each block of a cluster loads one box of a head");

// A unit is 64 queries for each block of the cluster.
DEVICE int first_query(Work work, int index) {
    return (work.first_unit(index) * CLUSTER + cluster_rank() * work.units(index)) * 64;
}

DEVICE void produce(const TensorMap& q, const TensorMap& k, const TensorMap& v, Work work, const Schedule& schedule) {
    QueryRing queries;
    TurnRing ring;
    for (int number = 0; number < schedule.pieces(); ++number) {
        const Piece piece = schedule.piece(number, work.tokens);
        const int column = work.head(piece.item) * HEAD_DIM, my_column = column + cluster_rank() * BOX_COLUMNS;
        const int query = first_query(work, piece.item);
        for (int key = piece.first_key; key < piece.end_key + KEYS; key += KEYS, ring.advance()) {
            const bool keys = key < piece.end_key, values = key > piece.first_key;
            const u32 to = ring.buffer() + cluster_rank() * KEY_BOX_BYTES;
            ring.claim((keys + values) * 2 * KEY_BOX_BYTES);
            if (keys) broadcast_box(to, k, key, my_column, ring.filled());
            if (values) broadcast_box(to + 2 * KEY_BOX_BYTES, v, key - KEYS, my_column, ring.filled());
            // The queries are loaded after the first keys, since the keys' slot is free sooner.
            NO_UNROLL for (int i = 0; !values && i < CONSUMERS; ++i, queries.advance()) {
                queries.claim();
                UNROLL for (int box = 0; box < 2; ++box)
                    load_box(queries.buffer() + box * QUERY_BOX_BYTES, q, query + 64 * i, column + box * BOX_COLUMNS,
                             queries.filled());
            }
        }
    }
}

// A thread's share of 64 queries: two rows, each spread over four lanes.
struct Rows : Softmax {
    float scores[KEYS / 2], o[HEAD_DIM / 2];
    u32 p[KEYS / 4];

    DEVICE void reset() {
        UNROLL for (float& value : o) value = 0;
        Softmax::reset();
    }
    // A run has WIDTH keys, which is KEYS for all but a short last one.
    template <int WIDTH>
    DEVICE static void start_qk(float (&scores)[WIDTH / 2], u32 queries, u32 keys) {
        const u64 a = describe(queries), b = describe(keys);
        UNROLL for (int i = 0; i < HEAD_DIM / 16; ++i)
            wgmma(scores, advanced(a, i / 4 * QUERY_BOX_BYTES + i % 4 * 32),
                  advanced(b, i / 4 * KEY_BOX_BYTES + i % 4 * 32), i);
    }
    template <int WIDTH>
    DEVICE void start_pv(u32 values) {
        const u64 b = describe(values, KEY_BOX_BYTES);
        UNROLL for (int i = 0; i < WIDTH / 16; ++i)
            wgmma_from_registers(o, p + 4 * i, advanced(b, 16 * i * BOX_ROW_BYTES));
    }
    // Makes p from the scores of the first `keys` keys.
    template <int WIDTH>
    DEVICE void softmax(int keys = WIDTH) {
        float rescale[2];
        if (add_run<WIDTH>(scores, keys, LOG2_SCALE, p, rescale))
            UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) o[i] *= rescale[i / 2 % 2];
    }
    // A warp's 16 rows go through its own staging, half a head at a time, so that stores are whole lines.
    DEVICE void write_out(StagedRows<8, Operand> staging, Operand* out, int stride, int rows) {
        const int lane = thread() % 32;
        const float inverse[2] = {inverse_sum(0), inverse_sum(1)};
        const auto pair = [&](int i) {
            return Operand::pack(o[2 * i] * inverse[i % 2], o[2 * i + 1] * inverse[i % 2]);
        };
        UNROLL for (int box = 0; box < 2; ++box) {
            __syncwarp();  // The last rows have been read.
            UNROLL for (int i = 0, first = 16 * box; i < 4; ++i, first += 4)
                store_matrices(shared_address(staging.at(lane % 16, 2 * i + lane / 16)),
                               pair(first), pair(first + 1), pair(first + 2), pair(first + 3));
            __syncwarp();  // These have been written.
            UNROLL for (int i = 0, row = lane / 8; i < 4; ++i, row += 4)
                if (row < rows)
                    store(out + row * stride + box * BOX_COLUMNS + lane % 8 * 8,
                          load_packed(staging.at(row, lane % 8)));
        }
    }
};

struct Consumer {
    Turns turns;
    QueryRing queries;
    TurnRing ring;
    Rows rows;

    // Takes one turn: multiplies p by VALUES values of the previous run, and the queries by NEW_KEYS keys of the next.
    template <int VALUES, int NEW_KEYS>
    DEVICE void multiply() {
        ring.await();
        if (VALUES) pin(rows.o), pin(reinterpret_cast<u32(&)[VALUES ? VALUES / 4 : 1]>(rows.p));
        turns.take();
        wgmma_begin();
        rows.start_pv<VALUES>(ring.buffer() + 2 * KEY_BOX_BYTES);
        if (VALUES && NEW_KEYS) {
            // The new scores take the registers of the old p.
            wgmma_commit();
            wgmma_await<0>();
            wgmma_begin();
        }
        float scores[NEW_KEYS ? NEW_KEYS / 2 : 1];
        if constexpr (NEW_KEYS) rows.start_qk<NEW_KEYS>(scores, queries.buffer(), ring.buffer());
        wgmma_commit();
        turns.pass();
        const TurnRing used = ring;
        ring.advance();
        wgmma_await<0>();
        if (VALUES) pin(rows.o);
        if (NEW_KEYS) pin(scores);
        UNROLL for (int i = 0; i < NEW_KEYS / 2; ++i) rows.scores[i] = scores[i];
        used.release();
    }
    template <int WIDTH>
    DEVICE void last_run(int keys) {
        if (WIDTH < KEYS) multiply<KEYS, WIDTH>();
        queries.release();
        rows.softmax<WIDTH>(keys);
        multiply<WIDTH, 0>();
    }
    DEVICE void attend(int keys) {
        multiply<0, KEYS>();
        for (; keys > KEYS + 64; keys -= KEYS) {
            rows.softmax<KEYS>();
            multiply<KEYS, KEYS>();
        }
        if (keys <= KEYS) return last_run<KEYS>(keys);
        rows.softmax<KEYS>();
        if (keys <= KEYS + 32) last_run<32>(keys - KEYS);
        else last_run<64>(keys - KEYS);
    }
    // A warpgroup with no queries must still take its turns, since the others wait for them.
    DEVICE void stand_by(int keys) {
        queries.release();
        for (int key = 0; key < keys + KEYS; key += KEYS, ring.advance()) {
            ring.await();
            turns.take();
            turns.pass();
            ring.release();
        }
    }

    DEVICE void run(Operand* out, Work work, const Schedule& schedule) {
        turns.begin();
        for (int number = 0; number < schedule.pieces(); ++number, queries.lap ^= 1) {
            const Piece piece = schedule.piece(number, work.tokens);
            queries.await();
            const int unit = turns.index;
            if (unit >= work.units(piece.item) || first_query(work, piece.item) + 64 * unit >= work.tokens) {
                stand_by(piece.keys());
                continue;
            }
            if (piece.first_key) schedule.from_previous(thread() / 32 - 4).take(rows.o, rows.row_sum, rows.shift);
            else rows.reset();
            attend(piece.keys());
            const int warp = thread() / 32 - 4, query = first_query(work, piece.item) + 16 * warp;
            const int stride = work.heads * HEAD_DIM, column = work.head(piece.item) * HEAD_DIM;
            if (piece.end_key < work.tokens) schedule.to_next(warp).give(rows.o, rows.row_sum, rows.shift);
            else rows.write_out({shared_memory + TurnRing::END + warp * WARP_STAGING_BYTES},
                                out + i64(query) * stride + column, stride, work.tokens - query);
        }
        turns.end();
    }
};

extern "C" __global__ void __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, 1)
attention(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
          Operand* out, Work work, const __grid_constant__ Schedule schedule) {
    if (threadIdx.x == 0) {
        prefetch(q), prefetch(k), prefetch(v);
        QueryRing::init(4), TurnRing::init(4 * CONSUMERS);
    }
    publish_barriers();
    await_previous_kernel();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
        shrink_registers<32>();
        if (threadIdx.x == 0) produce(q, k, v, work, schedule);
    } else {
        grow_registers<160>();
        Consumer consumer;
        consumer.queries.slot = consumer.turns.index = warpgroup - 1;
        consumer.run(out, work, schedule);
    }
    cluster_sync();  // A block's barriers must outlive the other block's arrivals.
}
