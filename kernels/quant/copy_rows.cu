// Copies rows of ELEMENT to rows of RESULT, both float types. rows.cuh says which rows.
//
// Each row has `row_threads` threads, which take neighbouring values ITERATIONS times. `copy_runs` writes 16 bytes each
// time, and takes aligned rows of whole runs. `copy_values` writes one value.
#include "quant/rows.cuh"

template <int N>
DEVICE void copy(const Transfer& transfer, Divisor row_threads) {
    i64 row = item();
    const i64 first = N * row_threads.take_remainder(row);
    // An iteration past the end repeats the first. A branch would keep the loads from being issued together.
    const auto column = [&](int it) {
        const i64 at = first + it * N * row_threads.divisor;
        return at < transfer.width ? at : first;
    };
    await_previous_kernel();
    if (row >= transfer.rows) return;
    const ELEMENT* from = reinterpret_cast<const ELEMENT*>(transfer.source_row(row));
    Packed<ELEMENT, N> values[ITERATIONS];
    UNROLL for (int it = 0; it < ITERATIONS; ++it) values[it] = load_packed<N>(from + column(it));

    // This comes after the loads, so that they do not wait for the destination's index.
    RESULT* to = reinterpret_cast<RESULT*>(transfer.destination[row]);
    const bool in_range = transfer.in_range();
    UNROLL for (int it = 0; it < ITERATIONS; ++it)
        if (in_range) store_global(to + column(it), Packed<RESULT, N>::of(values[it].unpack()));
}

extern "C" __global__ void copy_runs(const Transfer transfer, Divisor row_threads) {
    copy<16 / sizeof(RESULT)>(transfer, row_threads);
}

extern "C" __global__ void copy_values(const Transfer transfer, Divisor row_threads) { copy<1>(transfer, row_threads); }
