// The VAE's attention on Hopper: see wide.cuh.
//
// Warpgroup 0 loads. Warpgroup 1 keeps most of the queries in registers, and turns each run of KEYS keys into the
// softmax's numerators, p. Warpgroups 2 and 3 multiply p by half of the values' channels each. The blocks of a cluster
// share their loads.
//
// Shared memory, 225 KiB: rings of keys and of values, 96 each; two runs of p, 16; the queries' last channels, 16; the
// rows' factors; barriers.
#include "attention/wide.cuh"
#include "primitives/wgmma.cuh"

// A slot has half of a run: the keys are cut by channels, and the values by tokens, as their products go through them.
constexpr int SLOT_BYTES = KEYS * HALF * sizeof(Operand);
constexpr int BOX_BYTES = KEYS * BOX_ROW_BYTES, VALUE_BOX_BYTES = BOX_BYTES / 2, BARRIERS = SHARED_BYTES - 256;
using KeyRing = Ring<3, SLOT_BYTES, 0, BARRIERS>;
using ValueRing = Ring<3, SLOT_BYTES, KeyRing::END, BARRIERS + 64>;
// There are registers for this many of the queries' 32 steps of 16 channels. The others fill two boxes.
constexpr int HELD_STEPS = 24;
constexpr int P_START = ValueRing::END, QUERIES_START = P_START + 2 * BOX_BYTES;
constexpr int FACTORS_START = QUERIES_START + 2 * BOX_BYTES;
static_assert(KEYS == BOX_COLUMNS && KEYS == QUERIES && THREADS == 4 * WARPGROUP, "a run of p is one box");
static_assert(FACTORS_START + 3 * QUERIES * sizeof(float) <= BARRIERS, "the factors must end before the barriers");

// Runs take turns in two places for p. Every thread that writes or reads a place arrives at its barriers. Named
// barriers would do too, but compute-sanitizer reports false races when several of those are in use at once.
using PRing = Ring<2, BOX_BYTES, P_START, BARRIERS + 128>;
constexpr int QUERIES_WRITTEN = 1;
// Each place for p also has the rows' rescaling factors. A third list of factors has the inverses of the rows' sums.
constexpr int INVERSES = 2;

DEVICE float& factor(int list, int row) {
    return reinterpret_cast<float*>(shared_memory + FACTORS_START)[list * QUERIES + accumulator_row() + 8 * row];
}

// Fills the ring with `halves` slots. `place_of` gives a slot's first token and first channel.
template <typename SomeRing, int BYTES, typename PlaceOf>
DEVICE void produce(const TensorMap& map, int halves, PlaceOf place_of) {
    SomeRing ring;
    for (int half = 0; half < halves; ++half, ring.advance()) {
        const int2 place = place_of(half);
        ring.claim();
        NO_UNROLL for (int box = cluster_rank(); box < SLOT_BYTES / BYTES; box += CLUSTER)
            broadcast_box(ring.buffer() + box * BYTES, map, place.x, place.y + box * BOX_COLUMNS, ring.filled());
    }
}

// Writes the warp's 16 rows of a box, from the registers in which wgmma would take them.
DEVICE void write_box(int start, const u32* x) {
    const StagedRows<8, Operand> box{shared_memory + start};
    const int lane = thread() % 32, row = thread() / 32 % 4 * 16 + lane % 16;
    UNROLL for (int i = 0; i < 4; ++i, x += 4)
        store_matrices(shared_address(box.at(row, 2 * i + lane / 16)), x[0], x[1], x[2], x[3]);
    publish_to_wgmma();
}

// Returns the descriptor of step number `step` of 16 channels, in boxes that follow each other.
DEVICE u64 at_step(u64 boxes, int step) { return advanced(boxes, step / 4 * BOX_BYTES + step % 4 * 32); }

DEVICE void score_keys(const Operand* q, i64 stride, int tokens) {
    u32 queries[HELD_STEPS][4], others[DIM / 16 - HELD_STEPS][4];
    load_queries(others, q + 16 * HELD_STEPS, stride, tokens);
    write_box(QUERIES_START, others[0]), write_box(QUERIES_START + BOX_BYTES, others[4]);
    named_wait(QUERIES_WRITTEN, WARPGROUP);
    load_queries(queries, q, stride, tokens);
    const u64 other_queries = describe(shared_address(shared_memory) + QUERIES_START);
    Softmax softmax;
    softmax.reset();
    KeyRing ring;
    PRing place, previous;
    for (int key = 0; key < tokens; key += KEYS, previous = place, place.advance()) {
        float scores[KEYS / 2];
        const KeyRing first = ring;
        UNROLL for (int half = 0; half < 2; ++half) {
            if (half) ring.advance();
            ring.await();
            const u64 keys = describe(ring.buffer());
            wgmma_begin();
            UNROLL for (int i = 0, step = half * HALF / 16; i < HALF / 16; ++i, ++step) {
                if (step < HELD_STEPS) wgmma(scores, queries[step % HELD_STEPS], at_step(keys, i), step);
                else wgmma(scores, at_step(other_queries, step - HELD_STEPS), at_step(keys, i), true);
            }
            wgmma_commit();
        }
        wgmma_await<1>();
        first.release();
        wgmma_await<0>();
        pin(scores);
        // The run before this one is passed on only now, so that its product keeps the tensor cores busy during this
        // run's softmax.
        if (key) previous.filled().arrive();
        ring.release();
        ring.advance();

        u32 p[KEYS / 4];
        float rescale[2];
        softmax.add_run<KEYS>(scores, tokens - key, LOG2_SCALE, p, rescale);
        place.emptied().wait(place.lap ^ 1);
        if (threadIdx.x % 4 == 0) factor(place.slot, 0) = rescale[0], factor(place.slot, 1) = rescale[1];
        write_box(P_START + place.slot * BOX_BYTES, p);
    }
    const float inverse[2] = {softmax.inverse_sum(0), softmax.inverse_sum(1)};
    if (threadIdx.x % 4 == 0) factor(INVERSES, 0) = inverse[0], factor(INVERSES, 1) = inverse[1];
    previous.filled().arrive();
}

// `side` says which half of the channels is this warpgroup's.
DEVICE void sum_values(Operand* out, int tokens, int side) {
    float o[HALF / 2] = {};
    ValueRing ring;
    PRing place;
    for (int key = 0; key < tokens; key += KEYS, place.advance()) {
        place.await();
        const float rescale[2] = {factor(place.slot, 0), factor(place.slot, 1)};
        if (__any_sync(0xffffffff, rescale[0] != 1 || rescale[1] != 1)) scale_rows(o, rescale);
        pin(o);
        const u64 p = describe(place.buffer());
        const ValueRing first = ring;
        UNROLL for (int half = 0; half < 2; ++half) {
            if (half) ring.advance();
            ring.await();
            const u64 values = describe(ring.buffer() + side * SLOT_BYTES / 2, VALUE_BOX_BYTES);
            wgmma_begin();
            UNROLL for (int i = 0; i < 2; ++i)
                UNROLL for (int n = 0; n < 2; ++n)
                    wgmma_untransposed(reinterpret_cast<float(*)[64]>(o)[n], at_step(p, 2 * half + i),
                                       advanced(values, 16 * i * BOX_ROW_BYTES + 2 * n * VALUE_BOX_BYTES));
            wgmma_commit();
        }
        wgmma_await<1>();
        first.release();
        wgmma_await<0>();
        pin(o);
        place.emptied().arrive();
        ring.release();
        ring.advance();
    }
    scale_rows(o, {factor(INVERSES, 0), factor(INVERSES, 1)});
    write_half(o, out + side * HALF, tokens);
}

extern "C" __global__ void __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, 1)
wide_attention(const Operand* q, i64 q_stride, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
               Operand* out, int tokens) {
    if (threadIdx.x == 0) {
        prefetch(k), prefetch(v);
        KeyRing::init(4), ValueRing::init(8);
        UNROLL for (int slot = 0; slot < 2; ++slot)
            PRing::at(slot).filled().init(WARPGROUP), PRing::at(slot).emptied().init(2 * WARPGROUP);
    }
    publish_barriers();
    await_previous_kernel();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
        shrink_registers<24>();
        // Each ring has a warp of its own, so that neither waits for the other's slots.
        const int halves = 2 * ceil_div(tokens, KEYS);
        if (threadIdx.x == 0)
            produce<KeyRing, BOX_BYTES>(k, halves, [](int half) { return int2{half / 2 * KEYS, half % 2 * HALF}; });
        if (threadIdx.x == 32)
            produce<ValueRing, VALUE_BOX_BYTES>(v, halves, [](int half) { return int2{half * (KEYS / 2), 0}; });
    } else if (warpgroup == 1) {
        grow_registers<168>();
        score_keys(q, q_stride, tokens);
    } else {
        grow_registers<160>();
        sum_values(out, tokens, warpgroup - 2);
    }
    cluster_sync();  // A block's barriers must outlive the other blocks' arrivals.
}
