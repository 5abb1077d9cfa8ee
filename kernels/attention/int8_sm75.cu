// Attention in eight bits on mma.sync, for SM75 and later. See int8.cuh.
//
// q: [tokens, heads * 128] with 16-byte aligned rows; out is dense. A block takes 16 queries of one head for each of
// its warps, of which the launcher chooses up to MAX_WARPS. All warps both copy and multiply.
//
// Shared memory: STAGES tiles, and the queries' codes. SM75 has room for one tile; the others copy the next early.
#include "attention/int8.cuh"
#include "primitives/mma.cuh"

constexpr int STAGES = HAS_ASYNC_COPIES ? 2 : 1;
static_assert(STAGES * TILE_BYTES + MAX_WARPS * 16 * HEAD_DIM <= (HAS_ASYNC_COPIES ? SHARED_BYTES : SM75_SHARED_BYTES),
              "the tiles and the queries must fit");

DEVICE void start_copy(Tile& to, const Tile& from) {
    const u8* source = from.keys;
    if (HAS_ASYNC_COPIES) {
        NO_UNROLL for (int at = 16 * threadIdx.x; at < USED_TILE_BYTES; at += 16 * blockDim.x)
            copy_async(shared_address(&to) + at, source + at);
        commit_copies();
        return;
    }
    constexpr int IN_FLIGHT = 9;
    NO_UNROLL for (int first = 16 * threadIdx.x; first < USED_TILE_BYTES; first += IN_FLIGHT * 16 * blockDim.x) {
        const auto at = [&](int i) { return min(first + i * 16 * int(blockDim.x), USED_TILE_BYTES - 16); };
        Packed<u8, 16> runs[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; ++i) runs[i] = load_packed<16>(source + at(i));
        UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
            if (at(i) == first + i * 16 * blockDim.x) store(reinterpret_cast<u8*>(&to) + at(i), runs[i]);
    }
}

// sums[16, 16] += a[16, 32] * b[16, 32]^T, where b is the rows from `row` on and the 32 codes of `step`.
template <typename A>
DEVICE void multiply(int* sums, const u32 (&a)[4], const u8* b, int row, int step) {
    const int lane = threadIdx.x % 32;
    u32 fragments[4];
    const u32 first = shared_address(b) + swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16);
    load_matrices(fragments, (first ^ 32 * step) + row * 128);
    UNROLL for (int n = 0; n < 2; ++n)
        mma<A, i8>(reinterpret_cast<int(&)[4]>(sums[4 * n]), a, fragments[2 * n], fragments[2 * n + 1]);
}

extern "C" __global__ void __launch_bounds__(32 * (HAS_ASYNC_COPIES ? MAX_WARPS : SM75_MAX_WARPS), 1)
attention_int8(const T* q, i64 stride, const Tile* tiles, T* out, int tokens) {
    const int head = blockIdx.y, first = blockIdx.x * (blockDim.x / 2), count = ceil_div(tokens, KEYS);
    const int lane = threadIdx.x % 32, warp_query = threadIdx.x / 32 * 16;
    Tile* stages = reinterpret_cast<Tile*>(shared_memory);
    u8* queries = shared_memory + STAGES * TILE_BYTES;
    tiles += head * count;
    await_previous_kernel();

    if (STAGES > 1) start_copy(stages[0], tiles[0]);
    Rows rows(q + first * stride + head * HEAD_DIM, stride, tokens - first, queries);
    NO_UNROLL for (int index = 0; index < count; ++index) {
        if (STAGES > 1) {
            await_copies<0>();
        } else {
            __syncthreads();  // Every warp has finished with the last tile.
            start_copy(stages[0], tiles[index]);
        }
        __syncthreads();  // This tile has arrived, and any other stage is free.
        if (STAGES > 1 && index + 1 < count) start_copy(stages[(index + 1) % STAGES], tiles[index + 1]);
        if (first + warp_query >= tokens) continue;

        const Tile& tile = stages[index % STAGES];
        u32 first_query = shared_address(queries) + swizzled(warp_query + lane % 16, lane / 16 * 16);
        asm volatile("" : "+r"(first_query));  // Otherwise all four addresses would hold registers throughout.
        int scores[KEYS / 2] = {};
        UNROLL for (int step = 0; step < HEAD_DIM / 32; ++step) {
            u32 a[4];
            load_matrices(a, first_query ^ 32 * step);
            UNROLL for (int key = 0; key < KEYS; key += 16) multiply<i8>(scores + key / 2, a, tile.keys, key, step);
        }
        u32 p[KEYS / 32][4];
        rows.softmax(scores, tile, tokens - index * KEYS, p);
        UNROLL for (int run = 0; run < 4; ++run) {
            int sums[16] = {};
            UNROLL for (int step = 0; step < KEYS / 32; ++step)
                UNROLL for (int row = 0; row < 32; row += 16)
                    multiply<u8>(sums + row / 2, p[step], tile.values, 32 * run + row, step);
            rows.accumulate(run, sums, tile);
        }
    }
    const i64 width = gridDim.y * HEAD_DIM;
    rows.write_out(out + first * width + head * HEAD_DIM, width, tokens - first);
}
