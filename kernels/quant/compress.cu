// Encodes rows of ELEMENT, a float type, as rows of RESULT, a format with blocks of 32. rows.cuh says which rows.
//
// A lane encodes a whole block, so a block's scale is worked out once. A warp's 32 blocks pass through its own part
// of shared memory on the way in and on the way out, so that global memory sees only runs of 16 bytes side by side.
// If a block is not finite or does not fit the format, the alarm is raised and its warp writes nothing.
// The floats are dense and 16-byte aligned.
#include "quant/rows.cuh"

constexpr int WARPS = THREADS / 32, N = 16 / sizeof(ELEMENT), BLOCK_RUNS = 32 / N;
using Run = Packed<ELEMENT, N>;
using Unit = RESULT::Unit;

// Eight lanes have no bank conflict, whether they take neighbouring runs or the same run of neighbouring blocks.
DEVICE int swizzled(int run) { return run ^ run / 8 % BLOCK_RUNS; }

extern "C" __global__ void __launch_bounds__(32 * WARPS)
compress(const Transfer transfer, Divisor row_bytes) {
    __shared__ Run staged_runs[WARPS][32 * BLOCK_RUNS];
    __shared__ __align__(16) u8 staged_bytes[WARPS][32 * RESULT::BYTES];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const i64 first = 32 * (i64(blockIdx.x) * WARPS + warp);
    const int blocks = min(i64(u64(transfer.rows * transfer.width) / 32) - first, i64(32));
    const ELEMENT* from = reinterpret_cast<const ELEMENT*>(transfer.source.data) + 32 * first + N * lane;
    await_previous_kernel();

    Run runs[BLOCK_RUNS] = {};
    UNROLL for (int i = 0; i < BLOCK_RUNS; ++i)
        if (32 * i + lane < blocks * BLOCK_RUNS) runs[i] = load_packed<N>(from + 32 * N * i);
    // FP32 has twice the bytes in flight, and is faster without prefetching.
    if (sizeof(ELEMENT) == 2)
        prefetch_ahead<1 << 22>(from, 32 * 32 * WARPS, transfer.rows * transfer.width - 32 * first);
    i64 first_row = first * RESULT::BYTES;
    const i64 start = row_bytes.take_remainder(first_row);
    if (blocks <= 0) return;
    u8* const first_to = transfer.destination[first_row] + start;
    UNROLL for (int i = 0; i < BLOCK_RUNS; ++i) staged_runs[warp][swizzled(32 * i + lane)] = runs[i];
    __syncwarp();  // The values have been staged.

    Packed<ELEMENT, 32> mine;
    UNROLL for (int i = 0; i < BLOCK_RUNS; ++i) {
        const Run run = staged_runs[warp][swizzled(BLOCK_RUNS * lane + i)];
        UNROLL for (int j = 0; j < 4; ++j) mine.words[4 * i + j] = run.words[j];
    }
    const Block x(mine);
    const bool fits = RESULT::encode(x, staged_bytes[warp] + lane * RESULT::BYTES);
    const bool good = fits && size_bits(x.size()) < INFINITY_BITS;
    if (__any_sync(0xffffffff, !good | !transfer.in_range())) return transfer.alarm.raise();
    __syncwarp();  // The blocks have been staged.

    const int end = blocks * RESULT::BYTES;
    if (blocks == 32 && start + end <= row_bytes.divisor && reinterpret_cast<u64>(first_to) % 16 == 0) {
        UNROLL for (int at = 16 * lane, i = 0; i < ceil_div(RESULT::BYTES, 16); ++i, at += 16 * 32)
            if (at < 32 * RESULT::BYTES) store_global(first_to + at, load_packed<16>(staged_bytes[warp] + at));
        return;
    }
    for (int at = 16 * lane; at < end; at += 16 * 32) {
        i64 row = first * RESULT::BYTES + at, within = row_bytes.take_remainder(row);
        u8* to = transfer.destination[row] + within;
        if (within + 16 <= row_bytes.divisor && reinterpret_cast<u64>(to) % 16 == 0) {
            store_global(to, load_packed<16>(staged_bytes[warp] + at));
            continue;
        }
        NO_UNROLL for (int i = at; i < min(at + 16, end); i += sizeof(Unit), within += sizeof(Unit)) {
            if (within == row_bytes.divisor) ++row, within = 0;
            *reinterpret_cast<Unit*>(transfer.destination[row] + within) =
                *reinterpret_cast<Unit*>(staged_bytes[warp] + i);
        }
    }
}
