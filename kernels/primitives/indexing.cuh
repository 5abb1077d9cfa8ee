// Finds a thread's place in a tensor from its number.
#pragma once
#include "primitives/numbers.cuh"

// Division as one multiplication. It is exact while the dividend times `divisor` is below 2^63.
struct Divisor {
    i64 divisor;
    u64 magic;  // (2^64 - 1) / divisor, rounded down.

    DEVICE i64 quotient(i64 n) const { return __umul64hi(n + 1, magic); }
    // Returns n % divisor, and leaves the quotient in n.
    DEVICE i64 take_remainder(i64& n) const {
        const i64 whole = n;
        n = quotient(n);
        return whole - n * divisor;
    }
};

// Returns the item that this thread takes in iteration `it` of COUNT. The threads of a warp take neighbouring items.
template <int COUNT = 1>
DEVICE i64 item(int it = 0) { return i64(blockIdx.x) * (COUNT * blockDim.x) + (it * blockDim.x + threadIdx.x); }
