// Decodes rows of ELEMENT, a block format, into aligned rows of RESULT, a float type. rows.cuh says which rows.
//
// A row is cut into `row_spans` spans, and a team of lanes takes each. It fetches the span's bytes into shared memory
// in aligned runs of 16, all at once, so that the small reads of decoding never wait for global memory. Then each lane
// writes 16 bytes ITERATIONS times. In `expand_long` a team is a warp. In `expand_short` a span is SHORT_SPAN values.
// Blocks are aligned to the largest power of two, up to 4, that divides their size. `end` is the end of the last row.
#include "quant/rows.cuh"

constexpr int N = 16 / sizeof(RESULT);

DEVICE constexpr u64 bytes_of(u64 values) { return values / ELEMENT::VALUES * ELEMENT::BYTES; }

template <int SPAN>
DEVICE void expand(const Transfer& transfer, Divisor row_spans, const u8* end) {
    constexpr int TEAM = SPAN / (ITERATIONS * N), RUNS = ceil_div(bytes_of(SPAN) + 15, 16);
    __shared__ Packed<u8, 16> staged[THREADS / TEAM][RUNS];
    const u32 lane = threadIdx.x % TEAM, team = threadIdx.x / TEAM;
    u8* const staged_bytes = reinterpret_cast<u8*>(staged[team]);
    i64 row = i64(blockIdx.x) * (THREADS / TEAM) + team;
    const i64 first = SPAN * row_spans.take_remainder(row);
    const int count = row < transfer.rows ? min(transfer.width - first, i64(SPAN)) : 0;
    row = min(row, transfer.rows - 1);
    await_previous_kernel();
    const bool in_range = transfer.in_range();
    const u8* from = transfer.source_row(row) + bytes_of(first);
    RESULT* to = reinterpret_cast<RESULT*>(transfer.destination[row]) + first + N * lane;

    const u32 skew = reinterpret_cast<u64>(from) % 16, bytes = skew + u32(bytes_of(count));
    from -= skew;
    if (from + 16 * RUNS <= end) {
        Packed<u8, 16> runs[ceil_div(RUNS, TEAM)];
        UNROLL for (int i = 0, at = lane; i * TEAM < RUNS; ++i, at += TEAM)
            if (16 * at < bytes) runs[i] = load_packed<16>(from + 16 * at);
        UNROLL for (int i = 0, at = lane; i * TEAM < RUNS; ++i, at += TEAM)
            if (16 * at < bytes) staged[team][at] = runs[i];
    } else {
        NO_UNROLL for (int at = skew + lane; at < bytes; at += TEAM) staged_bytes[at] = from[at];
    }
    __syncwarp();  // The bytes have been staged.

    // Past the row's end, whatever is there is decoded and dropped.
    UNROLL for (u32 start = 0; start < SPAN; start += N * TEAM) {
        const u32 at = start | N * lane;
        const u8* block = staged_bytes + skew + u32(bytes_of(start) + bytes_of(N * lane));
        const auto values = join_quads<N>([&](int i) { return ELEMENT::decode(block, at % ELEMENT::VALUES | i); });
        const auto packed = pack_finite<RESULT>(values);
        if (in_range & at < count) store_global(to + start, packed);
    }
}

extern "C" __global__ void expand_long(const Transfer transfer, Divisor row_spans, const u8* end) {
    expand<32 * ITERATIONS * N>(transfer, row_spans, end);
}

extern "C" __global__ void expand_short(const Transfer transfer, Divisor row_spans, const u8* end) {
    expand<SHORT_SPAN>(transfer, row_spans, end);
}
