// Attention in eight bits on wgmma, for Hopper. See int8.cuh.
//
// q: [tokens, heads * 128] with 16-byte aligned rows; out is dense. A block takes one item, with a warpgroup for each
// unit. Softmax costs more than the products here, so the registers all go to those warpgroups, and the
// first thread also starts the copies. The warpgroups drift apart, so that one's softmax runs under another's products.
//
// Shared memory: a ring of STAGES tiles, the queries' codes, and barriers.
#include "attention/int8.cuh"
#include "primitives/wgmma.cuh"

constexpr int STAGES = 5, TILES_AHEAD = 3, BARRIERS = SHARED_BYTES - 1024;
using Tiles = Ring<STAGES, TILE_BYTES, 0, BARRIERS>;
static_assert(CLUSTER == 1 && Tiles::END + 3 * UNIT_QUERIES * HEAD_DIM <= BARRIERS, "the queries must fit");

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
attention_int8(const T* q, i64 stride, const Tile* tiles, T* out, Work work) {
    const Item item(work);
    const int warpgroup = warpgroup_index(), count = item.tiles;
    u8* queries = shared_memory + Tiles::END;
    tiles += item.head * count;
    if (threadIdx.x == 0) Tiles::init(4 * item.units);
    publish_barriers();
    await_previous_kernel();
    if (warpgroup >= item.units) return;

    const auto start_copy = [&](int index) {
        const Tiles ring = Tiles::at(index);
        ring.claim(USED_TILE_BYTES);
        load_bytes(ring.buffer(), tiles + index, USED_TILE_BYTES, ring.filled());
    };
    if (threadIdx.x == 0)
        for (int index = 0; index < min(TILES_AHEAD, count); ++index) start_copy(index);
    Rows rows(q + item.first * stride + item.head * HEAD_DIM, stride, work.tokens - item.first, queries);
    publish_to_wgmma();
    named_wait(1 + warpgroup, WARPGROUP);  // Every warp has written its queries.

    for (int index = 0; index < count; ++index) {
        if (threadIdx.x == 0 && index + TILES_AHEAD < count) start_copy(index + TILES_AHEAD);
        __syncwarp();
        const Tiles ring = Tiles::at(index);
        const Tile& tile = reinterpret_cast<const Tile*>(shared_memory)[ring.slot];
        const u64 a = describe(shared_address(queries) + warpgroup * 64 * HEAD_DIM), keys = describe(ring.buffer());
        int scores[KEYS / 2];
        ring.await();
        wgmma_begin();
        UNROLL for (int bytes = 0; bytes < HEAD_DIM; bytes += 32)
            wgmma(scores, advanced(a, bytes), advanced(keys, bytes), bytes);
        wgmma_commit();
        wgmma_await<0>();
        pin(scores);

        u32 p[KEYS / 32][4];
        rows.softmax<false>(scores, tile.key_scales[quad_lane()], work.tokens - index * KEYS, p);
        int (&sums)[HEAD_DIM / 2] = scores;
        UNROLL for (auto& step : p) pin(step);
        wgmma_begin();
        UNROLL for (int step = 0; step < KEYS / 32; ++step)
            wgmma_unsigned(sums, p[step], advanced(keys, sizeof(tile.keys) + 32 * step), step);
        wgmma_commit();
        wgmma_await<0>();
        pin(sums);
        UNROLL for (int run = 0; run < 4; ++run) rows.accumulate(run, sums + 16 * run, tile.value_scales);
        __syncwarp();  // Every lane has read the tile's scales.
        ring.release();
    }
    rows.write_out(out, work);
}
