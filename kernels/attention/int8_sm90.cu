// Attention in eight bits on wgmma, for Hopper. See int8.cuh.
//
// q: [tokens, heads * 128] with 16-byte aligned rows; out is dense. Blocks are persistent: see schedule.cuh. Each unit
// of an item has a warpgroup, which in one turn multiplies a tile's values and then the next tile's keys. Softmax costs
// more than the products here, so the registers all go to those warpgroups, and the first thread starts the copies.
//
// Shared memory: a ring of STAGES tiles, the queries' codes, and barriers.
#include "attention/int8.cuh"
#include "attention/schedule.cuh"
#include "primitives/wgmma.cuh"

// When the first warpgroup has its turn for a tile's keys, all have finished with the tile two before it. So the turns
// already keep a slot from being overwritten too early, and slots need not be released.
constexpr int STAGES = 4, TILES_AHEAD = STAGES - 2, BARRIERS = SHARED_BYTES - 1024;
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

// `earlier` is the number of tiles that have passed through the ring before this piece.
DEVICE void attend_piece(const T* q, i64 stride, const Quantized& quantized, T* out, Work work,
                         const Schedule& schedule, Piece piece, int earlier) {
    const Item item(work, piece.item);
    const int warpgroup = warpgroup_index(), count = ceil_div(piece.keys(), KEYS);
    const int first_tile = item.head * item.tiles + piece.first_key / KEYS;
    const Turns turns = {warpgroup};
    if (warpgroup >= item.units) {  // It has no queries, but the others count on its turns.
        NO_UNROLL for (int turn = 0; turn <= count; ++turn) turns.take(), turns.pass();
        return;
    }

    const auto start_copy = [&](int index) {
        if (threadIdx.x == 0 && index < count) {
            const Tiles ring = Tiles::at(earlier + index);
            ring.filled().arrive_expecting(TILE_BYTES);
            load_bytes(ring.buffer(), quantized.tiles + first_tile + index, TILE_BYTES, ring.filled());
        }
        __syncwarp();
    };
    UNROLL for (int index = 0; index < TILES_AHEAD; ++index) start_copy(index);
    u8* queries = shared_memory + Tiles::END;
    Rows rows(q + item.first * stride + item.head * HEAD_DIM, stride, work.tokens - item.first, queries);
    publish_to_wgmma();
    if (piece.first_key) schedule.from_previous(thread() / 32).take(rows.o, rows.row_sum, rows.row_max);

    const u64 a = describe(shared_address(queries) + warpgroup * 64 * HEAD_DIM);
    const float* key_scales = quantized.key_scales + 4 * first_tile + quad_lane();
    Tiles::at(earlier).await();
    turns.take();  // By then every warp has written its queries.
    for_each_tile(piece.keys(), [&](auto width, int index, int real_keys) {
        constexpr int WIDTH = decltype(width)::VALUE;
        const Tiles ring = Tiles::at(earlier + index);
        const u64 keys = describe(ring.buffer());
        const float key_scale = key_scales[4 * index];
        int scores[WIDTH / 2], sums[HEAD_DIM / 2];
        wgmma_begin();
        UNROLL for (int bytes = 0; bytes < HEAD_DIM; bytes += 32)
            wgmma(scores, advanced(a, bytes), advanced(keys, bytes), bytes);
        wgmma_commit();
        turns.pass();
        if (index + 1 < count) Tiles::at(earlier + index + 1).await();
        start_copy(index + TILES_AHEAD);
        wgmma_await<0>();
        pin(scores);

        u32 p[WIDTH / 32][4];
        rows.softmax<false, WIDTH>(scores, key_scale, real_keys, p);
        UNROLL for (auto& step : p) pin(step);
        turns.take();
        wgmma_begin();
        UNROLL for (int step = 0; step < WIDTH / 32; ++step)
            wgmma_unsigned(sums, p[step], advanced(keys, KEYS * HEAD_DIM + 32 * step), step);
        wgmma_commit();
        wgmma_await<0>();
        pin(sums);
        rows.accumulate(0, sums);
    });
    turns.pass();
    if (piece.end_key < work.tokens) schedule.to_next(thread() / 32).give(rows.o, rows.row_sum, rows.row_max);
    else rows.write_out(out, quantized, work, piece.item);
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
attention_int8(const T* q, i64 stride, Quantized quantized, T* out, Work work,
               const __grid_constant__ Schedule schedule) {
    if (threadIdx.x == 0) Tiles::init(1);
    publish_barriers();
    await_previous_kernel();
    const Turns turns = {warpgroup_index()};
    turns.begin();
    NO_UNROLL for (int number = 0, earlier = 0; number < schedule.pieces(); ++number) {
        const Piece piece = schedule.piece(number, work.tokens);
        attend_piece(q, stride, quantized, out, work, schedule, piece, earlier);
        earlier += ceil_div(piece.keys(), KEYS);
    }
    turns.end();
}
