// Attention in eight bits on wgmma, for Hopper. See int8.cuh.
//
// q: [tokens, heads * 128] with 16-byte aligned rows; out is dense. A block takes one item, with a warpgroup for each
// unit. Softmax costs more than the products here, so the registers all go to those warpgroups, and the
// first thread also starts the copies. The warpgroups drift apart, so that one's softmax runs under another's products.
//
// Shared memory: a ring of STAGES tiles, the queries' codes, and barriers.
#include "attention/int8.cuh"
#include "primitives/wgmma.cuh"

constexpr int STAGES = 6, TILES_AHEAD = 3, BARRIERS = SHARED_BYTES - 1024;
using Tiles = Ring<STAGES, TILE_BYTES, 0, BARRIERS>;
static_assert(CLUSTER == 1 && Tiles::END + 3 * UNIT_QUERIES * HEAD_DIM <= BARRIERS, "the queries must fit");

template <int COUNT>
struct Width {
    static constexpr int VALUE = COUNT;
};

// Calls `attend(width, index, keys)` for each tile. Only the first `width` keys of a short last tile are multiplied.
template <typename Attend>
DEVICE void for_each_tile(int keys, Attend attend) {
    int index = 0;
    NO_UNROLL for (; keys > KEYS; keys -= KEYS) attend(Width<KEYS>{}, index++, KEYS);
    if (keys <= 32) attend(Width<32>{}, index, keys);
    else if (keys <= 64) attend(Width<64>{}, index, keys);
    else attend(Width<KEYS>{}, index, keys);
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
attention_int8(const T* q, i64 stride, Quantized quantized, T* out, Work work) {
    const Item item(work);
    const int warpgroup = warpgroup_index(), count = item.tiles;
    u8* queries = shared_memory + Tiles::END;
    if (threadIdx.x == 0) Tiles::init(4 * item.units);
    publish_barriers();
    await_previous_kernel();
    if (warpgroup >= item.units) return;

    const auto start_copy = [&](int index) {
        if (threadIdx.x == 0 && index < count) {
            const Tiles ring = Tiles::at(index);
            ring.claim();
            load_bytes(ring.buffer(), quantized.tiles + item.head * count + index, TILE_BYTES, ring.filled());
        }
        __syncwarp();
    };
    UNROLL for (int index = 0; index < TILES_AHEAD; ++index) start_copy(index);
    Rows rows(q + item.first * stride + item.head * HEAD_DIM, stride, work.tokens - item.first, queries);
    publish_to_wgmma();
    named_wait(1 + warpgroup, WARPGROUP);  // Every warp has written its queries.

    const u64 a = describe(shared_address(queries) + warpgroup * 64 * HEAD_DIM);
    const float* key_scales = quantized.key_scales + 4 * item.head * count + quad_lane();
    Tiles::at(0).await();
    // A warp's time is the sum of its waits, so whatever can be is done while a product runs.
    for_each_tile(work.tokens, [&](auto width, int index, int real_keys) {
        constexpr int WIDTH = decltype(width)::VALUE;
        const Tiles ring = Tiles::at(index);
        const u64 keys = describe(ring.buffer());
        const float key_scale = key_scales[4 * index];
        int scores[WIDTH / 2], sums[HEAD_DIM / 2];
        wgmma_begin();
        UNROLL for (int bytes = 0; bytes < HEAD_DIM; bytes += 32)
            wgmma(scores, advanced(a, bytes), advanced(keys, bytes), bytes);
        wgmma_commit();
        start_copy(index + TILES_AHEAD);
        if (index + 1 < count) Tiles::at(index + 1).await();
        wgmma_await<0>();
        pin(scores);

        u32 p[WIDTH / 32][4];
        rows.softmax<false, WIDTH>(scores, key_scale, real_keys, p);
        UNROLL for (auto& step : p) pin(step);
        wgmma_begin();
        UNROLL for (int step = 0; step < WIDTH / 32; ++step)
            wgmma_unsigned(sums, p[step], advanced(keys, KEYS * HEAD_DIM + 32 * step), step);
        wgmma_commit();
        wgmma_await<0>();
        pin(sums);
        ring.release();
        rows.accumulate(0, sums);
    });
    rows.write_out(out, quantized, work);
}
