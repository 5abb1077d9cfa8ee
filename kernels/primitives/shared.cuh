// Dynamic shared memory, and the barriers inside one block.
#pragma once
#include "primitives/numbers.cuh"

extern __shared__ __align__(1024) unsigned char shared_memory[];

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Returns threadIdx.x, read again each time. Otherwise the compiler keeps what it derives from the index in registers
// throughout a loop.
DEVICE u32 thread() {
    u32 index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

// Returns the first of this thread's two rows, in an accumulator of 64 rows that four warps share.
DEVICE int accumulator_row() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }

// Named barrier `id` opens once `threads` threads have arrived or are waiting. __syncthreads() owns id 0.
DEVICE void named_wait(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Rows of 16-bit fragments. Fragment f of row r is at place f ^ (r % 8), so no row or column has a bank conflict.
template <int FRAGMENTS, typename T>
struct StagedRows {
    static constexpr int ROW_BYTES = 16 * FRAGMENTS;
    unsigned char* memory;

    DEVICE T* at(u32 row, u32 fragment) const {
        return reinterpret_cast<T*>(memory + row * ROW_BYTES + (fragment ^ row % 8) * 16);
    }
};
