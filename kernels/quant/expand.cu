// Rows of ELEMENT, a float type or a block format, to rows of RESULT, a float type. See rows.cuh for which rows.
//
// Each row has `row_threads` threads, which cross it in TURNS turns, side by side. A turn covers whole blocks, so a
// thread keeps its place in the block. Neighbouring lanes read neighbouring bytes, and L1 serves a scale to them all.
// `expand_runs` writes 16 bytes a turn, and its floats are aligned rows of whole runs. `expand_values` writes one
// value, and reads only floats. Blocks are aligned to the largest power of two, up to 4, that divides their size.
#include "quant/rows.cuh"

template <typename From>
constexpr bool IS_FLOAT = sizeof(From) > 1;  // A format is an empty struct.
constexpr int TURNS = IS_FLOAT<ELEMENT> ? 2 : 4;

template <int N, typename From>
DEVICE Values<N> read(const u8* row, u64 column, u32 within) {
    if constexpr (IS_FLOAT<From>) {
        return load_packed<N>(reinterpret_cast<const From*>(row) + column).unpack();
    } else {
        const u8* block = row + column / From::VALUES * From::BYTES;
        return join_quads<N>([&](int i) { return From::decode(block, within % From::VALUES | i); });
    }
}

// Behind a stream of writes, a read from memory takes microseconds, and a thread of a block format has few bytes in
// flight. So each block asks L2 for the bytes of a later one.
template <int N, typename From>
DEVICE void prefetch(const Transfer& transfer, Divisor row_threads) {
#if __CUDA_ARCH__ >= 900
    constexpr int AHEAD = 5 << 16;  // In threads. On an H200, Q3_K goes from 0.74 of a copy's speed to 0.91.
    if constexpr (!IS_FLOAT<From>) {
        i64 row = item() - threadIdx.x + AHEAD;
        const u64 column = N * (row_threads.take_remainder(row) + threadIdx.x * row_threads.divisor);
        if (threadIdx.x >= TURNS || row >= transfer.rows) return;
        const auto at = [&](u64 value) {
            const u8* byte = transfer.source(row) + min(value, u64(transfer.width)) / From::VALUES * From::BYTES;
            return reinterpret_cast<u64>(byte);
        };
        const u64 start = at(column) + 15 & ~15ull, end = at(column + N * blockDim.x) & ~15ull;
        if (start < end) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(u32(end - start)));
    }
#endif
}

template <int N>
DEVICE void expand(const Transfer& transfer, Divisor row_threads) {
    i64 row = item();
    const i64 first = N * row_threads.take_remainder(row);
    const auto column = [&](int turn) { return first + turn * N * row_threads.divisor; };
    await_previous_kernel();
    if (row >= transfer.rows) return;
    const u8* from = transfer.source(row);
    RESULT* to = reinterpret_cast<RESULT*>(transfer.to[row]);
    const bool in_range = transfer.in_range();

    // A turn past the end repeats the first, so that no branch keeps the loads apart.
    Values<N> values[TURNS];
    UNROLL for (int turn = 0; turn < TURNS; ++turn)
        values[turn] = read<N, ELEMENT>(from, column(turn) < transfer.width ? column(turn) : first, first);
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        const auto packed = IS_FLOAT<ELEMENT> ? Packed<RESULT, N>::of(values[turn]) : pack_finite<RESULT>(values[turn]);
        if (in_range) store_global(to + (column(turn) < transfer.width ? column(turn) : first), packed);
    }
    if (threadIdx.x < 32) prefetch<N, ELEMENT>(transfer, row_threads);
}

extern "C" __global__ void expand_runs(const Transfer transfer, Divisor row_threads) {
    expand<16 / sizeof(RESULT)>(transfer, row_threads);
}

extern "C" __global__ void expand_values(const Transfer transfer, Divisor row_threads) {
    if (IS_FLOAT<ELEMENT>) expand<1>(transfer, row_threads);
}
