// Rows of ELEMENT, a float type, to rows of RESULT, a format with blocks of 32. See rows.cuh for which rows.
//
// A lane encodes a whole block, so a block's scale is worked out once. A warp's 32 blocks pass through its own part
// of shared memory on the way in and on the way out, so that global memory sees only runs of 16 bytes side by side.
// If a block is not finite or does not fit the format, the alarm is raised and its warp writes nothing.
// The floats' rows are 16-byte aligned.
#include "quant/rows.cuh"

constexpr int WARPS = 4, N = 16 / sizeof(ELEMENT), BLOCK_RUNS = 32 / N;
using Run = Packed<ELEMENT, N>;
using Unit = RESULT::Unit;

// Eight lanes meet in no bank, whether they take neighbouring runs or the same run of neighbouring blocks.
DEVICE int swizzled(int run) { return run ^ run / 8 % BLOCK_RUNS; }

extern "C" __global__ void __launch_bounds__(32 * WARPS)
compress(const Transfer transfer, Divisor row_runs, Divisor row_bytes) {
    __shared__ Run staged_runs[WARPS][32 * BLOCK_RUNS];
    __shared__ __align__(16) u8 staged_bytes[WARPS][32 * RESULT::BYTES];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const i64 first = 32 * (i64(blockIdx.x) * WARPS + warp);
    const i64 all_runs = transfer.rows * row_runs.divisor;
    const int blocks = min(all_runs / BLOCK_RUNS - first, i64(32));
    await_previous_kernel();

    Run runs[BLOCK_RUNS];
    UNROLL for (int i = 0; i < BLOCK_RUNS; ++i) {
        i64 row = min(first * BLOCK_RUNS + 32 * i + lane, all_runs - 1);
        const i64 column = N * row_runs.take_remainder(row);
        const u8* from = transfer.from.data + row * transfer.from.stride;
        runs[i] = load_packed<N>(reinterpret_cast<const ELEMENT*>(from) + column);
    }
    if (!transfer.in_range()) return;
    UNROLL for (int i = 0; i < BLOCK_RUNS; ++i) staged_runs[warp][swizzled(32 * i + lane)] = runs[i];
    __syncwarp();  // The values have been staged.

    Block x;
    float zero = 0;  // NaN, if a value is not finite.
    UNROLL for (int i = 0; i < BLOCK_RUNS; ++i) {
        const Run run = staged_runs[warp][swizzled(BLOCK_RUNS * lane + i)];
        const Values<N> values = run.unpack();
        UNROLL for (int j = 0; j < N; ++j) x[N * i + j] = values[j], zero = fmaf(values[j], 0, zero);
    }
    const bool good = RESULT::encode(x, staged_bytes[warp] + lane * RESULT::BYTES) && zero == 0;
    if (__any_sync(0xffffffff, !good && lane < blocks)) return transfer.alarm.raise();
    __syncwarp();  // The blocks have been staged.

    const int end = blocks * RESULT::BYTES;
    for (int at = 16 * lane; at < end; at += 16 * 32) {
        i64 row = first * RESULT::BYTES + at, within = row_bytes.take_remainder(row);
        u8* to = transfer.to[row] + within;
        if (within + 16 <= row_bytes.divisor && reinterpret_cast<u64>(to) % 16 == 0) {
            *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(staged_bytes[warp] + at);
            continue;
        }
        _Pragma("unroll 1") for (int i = at; i < min(at + 16, end); i += sizeof(Unit), within += sizeof(Unit)) {
            if (within == row_bytes.divisor) ++row, within = 0;
            *reinterpret_cast<Unit*>(transfer.to[row] + within) = *reinterpret_cast<Unit*>(staged_bytes[warp] + i);
        }
    }
}
