// out = softmax(q * k^T / sqrt(128)) * v for each head, unmasked, on Hopper. The softmax is taken online, in FP32.
//
// q, k, v: [tokens, heads * 128] of OPERAND with 16-byte aligned rows, such as a QKV product's thirds; out is dense.
//
// Blocks are persistent, and take 192 or 128 queries of one head at a time, in a mix that fills the last wave. The two
// of a cluster share the head, and each loads half of every run of KEYS keys or values for both. Warpgroup 0 loads.
// Warpgroups 1 to 3 have 64 queries each and take turns on the tensor cores, so that one's softmax runs under the other
// two's products.
//
// Shared memory, 217 KiB: queries 48, a ring of keys and values 144, output staging 24, barriers.
#include "attention/work.cuh"
#include "primitives/wgmma.cuh"

constexpr int CONSUMERS = QUERIES / 64;
constexpr int QUERY_BOX_BYTES = QUERIES * BOX_ROW_BYTES, KEY_BOX_BYTES = KEYS * BOX_ROW_BYTES;
constexpr int WARP_STAGING_BYTES = 16 * BOX_ROW_BYTES;
constexpr float LOG2_SCALE = LOG2_E / 11.313708498984761f;  // sqrt(HEAD_DIM)
constexpr int BARRIERS = SHARED_BYTES - 1024;
using QueryRing = Ring<1, 2 * QUERY_BOX_BYTES, 0, BARRIERS>;
// A slot holds what one turn needs: a run of keys, then the values of the run before it.
using TurnRing = Ring<3, 4 * KEY_BOX_BYTES, QueryRing::END, BARRIERS + 16>;
static_assert(TurnRing::END + 4 * CONSUMERS * WARP_STAGING_BYTES <= BARRIERS, "staging must end before the barriers");
static_assert(THREADS == (1 + CONSUMERS) * WARPGROUP, "one warpgroup loads, and each other has 64 queries");
static_assert(HEAD_DIM == CLUSTER * BOX_COLUMNS, "each block of a cluster loads one box of a head");

// The last wave is dealt backwards, so that it misses the clusters that had the most tall items.
DEVICE int dealt(Work work, int first) {
    return first + (first + cluster_count() < work.count() ? cluster_index() : cluster_count() - 1 - cluster_index());
}
DEVICE int next_item(Work work, int index) { return dealt(work, (index / cluster_count() + 1) * cluster_count()); }
// A unit is 64 queries for each block of the cluster.
DEVICE int first_query(Work work, int index) {
    return (work.first_unit(index) * CLUSTER + cluster_rank() * work.units(index)) * 64;
}

DEVICE void produce(const TensorMap& q, const TensorMap& k, const TensorMap& v, Work work) {
    QueryRing queries;
    TurnRing ring;
    for (int index = dealt(work, 0); index < work.count(); index = next_item(work, index), queries.advance()) {
        const int column = work.head(index) * HEAD_DIM, my_column = column + cluster_rank() * BOX_COLUMNS;
        queries.claim();
        UNROLL for (int box = 0; box < 2; ++box)
            load_box(queries.buffer() + box * QUERY_BOX_BYTES, q, first_query(work, index), column + box * BOX_COLUMNS,
                     queries.filled());
        for (int key = 0; key < work.tokens + KEYS; key += KEYS, ring.advance()) {
            const bool keys = key < work.tokens, values = key > 0;
            const u32 to = ring.buffer() + cluster_rank() * KEY_BOX_BYTES;
            ring.claim((keys + values) * 2 * KEY_BOX_BYTES);
            if (keys) broadcast_box(to, k, key, my_column, ring.filled());
            if (values) broadcast_box(to + 2 * KEY_BOX_BYTES, v, key - KEYS, my_column, ring.filled());
        }
    }
}

// A thread's share of 64 queries: two rows, each spread over four lanes.
struct Rows {
    float scores[KEYS / 2], o[HEAD_DIM / 2], row_max[2], row_sum[2];
    u32 p[KEYS / 4];

    DEVICE void reset() {
        UNROLL for (float& value : o) value = 0;
        row_max[0] = row_max[1] = -1e30f;
        row_sum[0] = row_sum[1] = 0;
    }
    DEVICE void start_qk(u32 queries, u32 keys) {
        const u64 a = describe(queries), b = describe(keys);
        UNROLL for (int i = 0; i < HEAD_DIM / 16; ++i)
            wgmma(scores, advanced(a, i / 4 * QUERY_BOX_BYTES + i % 4 * 32),
                  advanced(b, i / 4 * KEY_BOX_BYTES + i % 4 * 32), i);
    }
    DEVICE void start_pv(u32 values) {
        const u64 b = describe(values, KEY_BOX_BYTES);
        UNROLL for (int i = 0; i < KEYS / 16; ++i)
            wgmma_from_registers(o, p + 4 * i, advanced(b, 16 * i * BOX_ROW_BYTES));
    }
    // Makes p from the scores of the first `keys` keys, and rescales o and row_sum to the new maximum.
    DEVICE void softmax(int keys) {
        if (keys < KEYS) {
            keys -= threadIdx.x % 4 * 2;
            UNROLL for (int i = 0; i < KEYS / 2; ++i)
                if (i / 4 * 8 + i % 2 >= keys) scores[i] = __uint_as_float(0xff800000);
        }
        float rescale[2];
        UNROLL for (int row = 0; row < 2; ++row) {
            float new_max = row_max[row];
            UNROLL for (int i = 2 * row; i < KEYS / 2; i += 4)
                new_max = fmaxf(new_max, fmaxf(scores[i], scores[i + 1]));
            new_max = fmaxf(new_max, exchange(new_max, 1));
            new_max = fmaxf(new_max, exchange(new_max, 2));
            rescale[row] = exp2_approx((row_max[row] - new_max) * LOG2_SCALE);
            row_max[row] = new_max;
            row_sum[row] *= rescale[row];
        }
        UNROLL for (int pair = 0; pair < KEYS / 4; ++pair) {
            const float shift = -row_max[pair % 2] * LOG2_SCALE;
            const float a = exp2_approx(fmaf(scores[2 * pair], LOG2_SCALE, shift));
            const float b = exp2_approx(fmaf(scores[2 * pair + 1], LOG2_SCALE, shift));
            row_sum[pair % 2] += a + b;
            p[pair] = Operand::pack(a, b);
        }
        // After the first few runs a new maximum is rare.
        if (__any_sync(0xffffffff, rescale[0] != 1 || rescale[1] != 1))
            UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) o[i] *= rescale[i / 2 % 2];
    }
    // A warp's 16 rows go through its own staging, half a head at a time, so that stores are whole lines.
    DEVICE void write_out(StagedRows<8, Operand> staging, Operand* out, int stride, int rows) {
        const int lane = threadIdx.x % 32;
        const float inverse[2] = {1 / lane_sum(row_sum[0], 4), 1 / lane_sum(row_sum[1], 4)};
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

DEVICE void consume(int consumer, Operand* out, Work work) {
    QueryRing queries;
    TurnRing ring;
    Rows rows;
    const auto take_turn = [&] { named_wait(1 + consumer, 2 * WARPGROUP); };
    const auto pass_turn = [&] { named_arrive(consumer == CONSUMERS - 1 ? 1 : 2 + consumer, 2 * WARPGROUP); };
    const auto multiply = [&](bool values, bool keys) {
        ring.await();
        if (values) pin(rows.o), pin(rows.p);
        take_turn();
        wgmma_begin();
        if (values) rows.start_pv(ring.buffer() + 2 * KEY_BOX_BYTES);
        if (values && keys) {
            // The new scores take the registers of the old p.
            wgmma_commit();
            wgmma_await<0>();
            wgmma_begin();
        }
        if (keys) rows.start_qk(queries.buffer() + consumer * 64 * BOX_ROW_BYTES, ring.buffer());
        wgmma_commit();
        pass_turn();
        wgmma_await<0>();
        if (values) pin(rows.o);
        if (keys) pin(rows.scores);
        ring.release();
        ring.advance();
    };

    if (consumer == CONSUMERS - 1) pass_turn();
    for (int index = dealt(work, 0); index < work.count(); index = next_item(work, index), queries.advance()) {
        queries.await();
        if (consumer >= work.units(index)) {  // It has no queries, but the others count on its turns.
            queries.release();
            for (int key = 0; key < work.tokens + KEYS; key += KEYS, ring.advance()) {
                ring.await();
                take_turn();
                pass_turn();
                ring.release();
            }
            continue;
        }
        multiply(false, true);
        rows.reset();
        int left = work.tokens;
        for (; left > KEYS; left -= KEYS) {
            rows.softmax(KEYS);
            multiply(true, true);
        }
        queries.release();
        rows.softmax(left);
        multiply(true, false);

        const int warp = threadIdx.x / 32 - 4, query = first_query(work, index) + 16 * warp;
        const int stride = work.heads * HEAD_DIM;
        rows.write_out({shared_memory + TurnRing::END + warp * WARP_STAGING_BYTES},
                       out + i64(query) * stride + work.head(index) * HEAD_DIM, stride, work.tokens - query);
    }
    if (consumer == 0) take_turn();
}

extern "C" __global__ void __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, 1)
attention(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
          Operand* out, Work work) {
    if (threadIdx.x == 0) {
        prefetch(q), prefetch(k), prefetch(v);
        QueryRing::init(4 * CONSUMERS), TurnRing::init(4 * CONSUMERS);
    }
    publish_barriers();
    await_previous_kernel();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
        shrink_registers<32>();
        if (threadIdx.x == 0) produce(q, k, v, work);
    } else {
        grow_registers<160>();
        consume(warpgroup - 1, out, work);
    }
    cluster_sync();  // A block's barriers must outlive the other block's arrivals.
}
