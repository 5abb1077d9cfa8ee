// Attention in eight bits on mma.sync, for SM75 and later. See int8.cuh.
//
// q: [tokens, heads * 128] with 16-byte aligned rows; out is dense. A block takes one item, with four warps for each
// unit of 64 queries. SM75, and cards from FIRST_SHORT_SM on, need more registers and get only short items.
//
// All warps both copy and multiply, and meet at a barrier once for each tile. The second unit's warps meet after their
// softmax and the others before it, so that some use the tensor cores while the rest compute their softmax.
//
// Shared memory: STAGES windows, and the queries' codes. SM75 has room for one, and holds the next in registers.
#include "attention/int8.cuh"

constexpr int STAGES = HAS_ASYNC_COPIES ? 2 : 1;
constexpr int MAX_THREADS = (HAS_ASYNC_COPIES && __CUDA_ARCH__ < 10 * FIRST_SHORT_SM ? 3 : 2) * UNIT_THREADS;
static_assert(STAGES * TILE_BYTES + MAX_THREADS / 2 * HEAD_DIM <= (HAS_ASYNC_COPIES ? SHARED_BYTES : SM75_SHARED_BYTES),
              "the windows and the queries must fit");

// Window n is what the warps read between two meetings: the bytes from the values of tile n - 1 to the keys of tile n.
// The first two units copy it.
struct Windows {
    static constexpr int KEYS_AT = TILE_BYTES / 2, COPIERS = 2 * UNIT_THREADS, RUNS = TILE_BYTES / (16 * COPIERS);
    const Tile* tiles;
    int count, threads;
    Packed<u8, 16> on_the_way[RUNS];

    DEVICE static u8* stage(int window) { return shared_memory + window % STAGES * TILE_BYTES; }
    // Warps reach this barrier from two places in the code, which the instruction in named_wait does not allow.
    DEVICE void meet() const { asm volatile("barrier.sync 1, %0;" ::"r"(threads) : "memory"); }
    DEVICE void start(int window) {
        const int me = thread();
        if (window > count || me >= COPIERS) return;
        const u8* source = reinterpret_cast<const u8*>(tiles + window) - KEYS_AT + 16 * me;
        const u32 target = shared_address(stage(window)) + 16 * me;
        UNROLL for (int i = 0, at = 0; i < RUNS; ++i, at += 16 * COPIERS) {
            if (window == (at < KEYS_AT ? 0 : count)) continue;
            if (HAS_ASYNC_COPIES) copy_async(target + at, source + at);
            else on_the_way[i] = load_packed<16>(source + at);
        }
        if (HAS_ASYNC_COPIES) commit_copies();
    }
    // Waits for this window, and starts to copy the next.
    DEVICE void advance_to(int window) {
        if (HAS_ASYNC_COPIES) {
            await_copies<0>();
        } else {
            meet();  // Every warp has finished with the last window.
            UNROLL for (int i = 0; i < RUNS; ++i)
                store(stage(window) + 16 * (threadIdx.x + i * COPIERS), on_the_way[i]);
        }
        meet();  // This window has arrived, and any other stage is free.
        start(window + 1);
    }
};

// Returns the address from which this lane loads the keys' or the values' fragments.
DEVICE u32 first_fragment(const u8* rows) {
    const u32 lane = thread() & 31;
    return shared_address(rows) + swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16);
}

// sums[16, 16] += a[16, 32] * b[16, 32]^T, where b is the rows from `row` on and the 32 codes of `step`.
template <typename Code>
DEVICE void multiply(int* sums, const u32 (&a)[4], u32 b, int row, int step) {
    u32 fragments[4];
    load_matrices(fragments, (b ^ 32 * step) + row * 128);
    UNROLL for (int n = 0; n < 2; ++n)
        mma<Code>(reinterpret_cast<int(&)[4]>(sums[4 * n]), a, fragments[2 * n], fragments[2 * n + 1]);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
attention_int8(const T* q, i64 stride, Quantized quantized, T* out, Work work) {
    const Item item(work, blockIdx.x);
    const int threads = max(item.units * UNIT_THREADS, Windows::COPIERS);
    if (threadIdx.x >= threads) return;
    const bool meets_early = threadIdx.x / UNIT_THREADS != 1;
    u8* queries = shared_memory + STAGES * TILE_BYTES;
    Windows windows = {quantized.tiles + item.head * item.tiles, item.tiles, threads};
    await_previous_kernel();

    windows.start(0);
    Rows rows(q + item.first * stride + item.head * HEAD_DIM, stride, work.tokens - item.first, queries);
    windows.advance_to(0);
    NO_UNROLL for (int index = 0; index < item.tiles; ++index) {
        const u32 me = thread(), keys = first_fragment(Windows::stage(index) + Windows::KEYS_AT);
        const u32 first_query = shared_address(queries) + swizzled(me / 32 * 16 + me % 16, me / 16 % 2 * 16);
        const float key_scale = quantized.key_scales[4 * (item.head * item.tiles + index) + me % 4];
        int scores[KEYS / 2];
        UNROLL for (int& score : scores) score = __float_as_uint(ROUNDER);
        UNROLL for (int step = 0; step < HEAD_DIM / 32; ++step) {
            u32 a[4];
            load_matrices(a, first_query ^ 32 * step);
            UNROLL for (int key = 0; key < KEYS; key += 16) multiply<i8>(scores + key / 2, a, keys, key, step);
        }
        if (meets_early) windows.advance_to(index + 1);
        u32 p[KEYS / 32][4];
        rows.softmax<true, KEYS>(scores, key_scale, work.tokens - index * KEYS, p);
        if (!meets_early) windows.advance_to(index + 1);

        const u32 values = first_fragment(Windows::stage(index + 1));
        UNROLL for (int run = 0; run < 4; ++run) {
            int sums[16] = {};
            UNROLL for (int step = 0; step < KEYS / 32; ++step)
                UNROLL for (int row = 0; row < 32; row += 16)
                    multiply<u8>(sums + row / 2, p[step], values, 32 * run + row, step);
            rows.accumulate(16 * run, sums);
        }
    }
    rows.write_out(out, quantized, work, blockIdx.x);
}
