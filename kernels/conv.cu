// out = conv(x, weight) + bias + residual on Hopper, as a GEMM whose depth runs over taps and input channels.
//
// x: [height, width, channels] OPERAND. weight: [features, taps, taps, channels] OPERAND. bias: [features] FP32.
// out, residual: [height, width, features rounded up to 8] OPERAND, dense. TMA's zeros outside x are the padding.
// With 2 taps, x counts as enlarged 2x. Then out is twice as high and wide, and weight has a [features, 2, 2, channels]
// filter for each of the four places in a 2x2 square of out.
//
// Blocks are persistent, and a tile is 128 features of a 16x16 patch. The two blocks of a cluster take neighbouring
// patches and share the weights. Warpgroup 0 loads a box of 18 rows by 16 pixels for each column of taps. The three
// taps of that column all read this box, each one row further down. Warpgroups 1 and 2 each multiply eight rows of the
// patch, stage them in shared memory, and write them out during the next tile.
//
// Shared memory, 217 KiB: a ring of patches 72, a ring of weights 80, staging 64, barriers.
#include "primitives/wgmma.cuh"

static_assert(PATCH == 16 && SLAB_ROWS == 64 && THREADS == 3 * WARPGROUP, "the tile is as the contract says");
constexpr int FEATURES = 2 * SLAB_ROWS, PIXELS = PATCH * PATCH / 2, PASSES = PIXELS / 8;
constexpr int SLAB_BYTES = SLAB_ROWS * BOX_ROW_BYTES, PATCH_ROW_BYTES = PATCH * BOX_ROW_BYTES;
constexpr int BARRIERS = SHARED_BYTES - 1024;
using Patches = Ring<2, (PATCH + 2) * PATCH_ROW_BYTES, 0, BARRIERS>;
using Weights = Ring<5, 2 * SLAB_BYTES, Patches::END, BARRIERS + 32>;
using Staging = StagedRows<FEATURES / 8, Operand>;
static_assert(Weights::END + 2 * PIXELS * Staging::ROW_BYTES <= BARRIERS, "the staging must end before the barriers");

struct Tile {
    int row, column, feature, place;
};

struct Convolution {
    Operand* out;
    const Operand* residual;
    const float* bias;
    int height, width, channels, features, taps;

    DEVICE int zoom() const { return taps == 2 ? 2 : 1; }
    DEVICE int filters() const { return ceil_div(features, FEATURES) * zoom() * zoom(); }
    DEVICE int columns() const { return ceil_div(width, CLUSTER * PATCH); }
    DEVICE int tiles() const { return filters() * columns() * ceil_div(height, PATCH); }
    // Tiles of the same pixels follow each other, so x is read from memory once.
    DEVICE Tile tile(int index) const {
        const int filter = index % filters(), patch = index / filters(), places = zoom() * zoom();
        return {patch / columns() * PATCH, (patch % columns() * CLUSTER + cluster_rank()) * PATCH,
                filter / places * FEATURES, filter % places};
    }
};

DEVICE void produce(const TensorMap& x, const TensorMap& weight, const Convolution& conv) {
    Patches patches;
    Weights weights;
    for (int index = cluster_index(); index < conv.tiles(); index += cluster_count()) {
        const Tile tile = conv.tile(index);
        const int top = tile.row - conv.taps / 2 + tile.place / 2, left = tile.column - conv.taps / 2 + tile.place % 2;
        const int weight_row = tile.place * conv.features + tile.feature + 64 * cluster_rank();
        for (int channel = 0; channel < conv.channels; channel += BOX_COLUMNS)
            for (int across = 0; across < conv.taps; ++across, patches.advance()) {
                patches.claim();
                load_box(patches.buffer(), x, top, left + across, channel, patches.filled());
                for (int down = 0; down < conv.taps; ++down, weights.advance()) {
                    weights.claim();
                    broadcast_box(weights.buffer() + cluster_rank() * SLAB_BYTES, weight, weight_row,
                                  (down * conv.taps + across) * conv.channels + channel, weights.filled());
                }
            }
    }
}

// A staged half of a tile, written out eight pixels a pass. The residual is loaded two passes ahead.
struct Backlog {
    Staging staging;
    Tile tile;
    int pass = PASSES;
    Packed<Operand> ahead[2];

    // Returns where this thread's fragment of a pass goes in out, or -1 if it lies outside.
    DEVICE i64 index(const Convolution& conv, int pass) const {
        const int row = tile.row + pass / 2, column = tile.column + pass % 2 * 8 + threadIdx.x % WARPGROUP / 16;
        const int feature = tile.feature + threadIdx.x % 16 * 8, zoom = conv.zoom();
        if (pass >= PASSES || row >= conv.height || column >= conv.width || feature >= conv.features) return -1;
        const int pixel = (row * zoom + tile.place / 2) * conv.width * zoom + column * zoom + tile.place % 2;
        return i64(pixel) * (ceil_div(conv.features, 8) * 8) + feature;
    }
    DEVICE Packed<Operand> fetch(const Convolution& conv, int pass) const {
        const i64 at = index(conv, pass);
        return conv.residual && at >= 0 ? load_packed(conv.residual + at) : Packed<Operand>{};
    }
    DEVICE void start(const Convolution& conv, Tile staged) {
        tile = staged, pass = 0;
        ahead[0] = fetch(conv, 0), ahead[1] = fetch(conv, 1);
    }
    DEVICE void work(const Convolution& conv) {
        if (pass >= PASSES) return;
        Fragment value = load(staging.at(8 * pass + threadIdx.x % WARPGROUP / 16, threadIdx.x % 16));
        value += ahead[0].unpack();
        if (const i64 at = index(conv, pass); at >= 0) store(conv.out + at, value);
        ahead[0] = ahead[1], ahead[1] = fetch(conv, pass + 2);
        ++pass;
    }
    DEVICE void finish(const Convolution& conv) {
        while (pass < PASSES) work(conv);
    }
};

DEVICE void consume(int half, const Convolution& conv) {
    Patches patches, last_patch;
    Weights weights, last_weights;
    Backlog backlog = {{shared_memory + Weights::END + half * PIXELS * Staging::ROW_BYTES}};
    float first[PIXELS / 2], second[PIXELS / 2];

    for (int index = cluster_index(); index < conv.tiles(); index += cluster_count()) {
        Tile tile = conv.tile(index);
        float bias[4];
        UNROLL for (int i = 0; i < 4; ++i) {
            const int feature = tile.feature + i / 2 * 64 + accumulator_row() + i % 2 * 8;
            bias[i] = feature < conv.features ? conv.bias[feature] : 0;
        }
        const int boxes = ceil_div(conv.channels, BOX_COLUMNS) * conv.taps;
        for (int box = 0; box < boxes; ++box, last_patch = patches, patches.advance()) {
            patches.await();
            for (int down = 0; down < conv.taps; ++down, last_weights = weights, weights.advance()) {
                const u64 slabs = describe(weights.buffer());
                const u64 pixels = describe(patches.buffer() + (half * PATCH / 2 + down) * PATCH_ROW_BYTES);
                weights.await();
                wgmma_begin();
                UNROLL for (int bytes = 0; bytes < BOX_ROW_BYTES; bytes += 32) {
                    wgmma(first, advanced(slabs, bytes), advanced(pixels, bytes), box || down || bytes);
                    wgmma(second, advanced(slabs, SLAB_BYTES + bytes), advanced(pixels, bytes), box || down || bytes);
                }
                wgmma_commit();
                wgmma_await<1>();
                if (box || down) last_weights.release();
                if (box && !down) last_patch.release();
                backlog.work(conv);
            }
        }
        wgmma_await<0>();
        pin(first), pin(second);
        last_weights.release(), last_patch.release();

        backlog.finish(conv);
        tile.row += half * PATCH / 2;
        backlog.start(conv, tile);
        named_wait(1 + half, WARPGROUP);  // Every warp has read the pixels staged before.
        UNROLL for (int pixel = 0; pixel < PIXELS; pixel += 8) {
            Fragment x;
            UNROLL for (int i = 0; i < 4; ++i)
                x[i] = first[pixel / 2 + i] + bias[i / 2], x[4 + i] = second[pixel / 2 + i] + bias[2 + i / 2];
            stage_columns(backlog.staging, pixel, Packed<Operand>::of(x));
        }
        named_wait(1 + half, WARPGROUP);  // Every warp has staged its features.
    }
    backlog.finish(conv);
}

extern "C" __global__ void __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, 1)
conv(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const Convolution conv) {
    if (threadIdx.x == 0) prefetch(x), prefetch(weight), Patches::init(8), Weights::init(8);
    publish_barriers();
    await_previous_kernel();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
        shrink_registers<56>();
        if (threadIdx.x == 0) produce(x, weight, conv);
    } else {
        grow_registers<224>();
        consume(warpgroup - 1, conv);
    }
    cluster_sync();  // A block's barriers must outlive the other block's arrivals.
}
