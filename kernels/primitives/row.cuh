// For a block that reads one row once, and keeps it in registers: dim <= VALUES_PER_THREAD * blockDim.x.
#pragma once
#include "primitives/numbers.cuh"

// One thread's share of a row of T: RUNS runs of N values, which are 16 bytes each.
//
// A warp has 32 * VALUES_PER_THREAD neighbouring values, so a thread's runs lie at fixed distances from one address.
// Runs past the end of the row are read as zeros and are not written, so the code in between needs no branches.
template <typename T>
struct RowShare {
    static constexpr int N = 16 / sizeof(T), RUNS = VALUES_PER_THREAD / N, DISTANCE = 32 * N;
    int first, left;

    // `place` says which of each 32 runs is this lane's.
    DEVICE RowShare(int dim, int place = threadIdx.x % 32)
        : first(threadIdx.x / 32 * 32 * VALUES_PER_THREAD + N * place), left(dim - first) {}

    DEVICE bool has(int run) const { return run * DISTANCE < left; }
    // With ONCE, the row is read by load_once.
    template <bool ONCE = false>
    DEVICE void read(Packed<T, N> (&runs)[RUNS], const T* row) const {
        UNROLL for (int run = 0; run < RUNS; ++run) {
            const T* from = row + first + run * DISTANCE;
            runs[run] = !has(run) ? Packed<T, N>{} : ONCE ? load_once<N>(from) : load_packed<N>(from);
        }
    }
    // Reads one run of factors, which all rows share.
    DEVICE Values<N> factors(const float* all, int run) const {
        return has(run) ? load_packed<N>(all + first + run * DISTANCE).unpack() : Values<N>{};
    }
    template <typename Out>
    DEVICE void write(Out* row, int run, const Packed<Out, N>& values) const {
        if (has(run)) store(row + first + run * DISTANCE, values);
    }
};

#define FOR_EACH_RUN(share) UNROLL for (int run = 0; run < share.RUNS; ++run)
