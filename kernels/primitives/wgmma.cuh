// Warpgroup matrix products of the type that operands.cuh chooses. They need the target sm_90a.
//
// Of a [64, N] accumulator, warp w holds rows 16w to 16w + 15. In lane l, d[4j + 2h + c] is row l / 4 + 8h and
// column 8j + 2 (l % 4) + c.
#pragma once
#include "primitives/sm90.cuh"

// Describes boxes as TMA lays them out: swizzled rows of 128 bytes, 1024 bytes from one group of 8 rows to the next.
// `box_stride` matters only for a transposed operand that is wider than one box.
DEVICE u64 describe(u32 address, u32 box_stride = 16) {
    return (address & 0x3ffff) >> 4 | u64(box_stride >> 4) << 16 | u64(1024 >> 4) << 32 | u64(1) << 62;
}

DEVICE u64 advanced(u64 descriptor, int bytes) { return descriptor + (bytes >> 4); }

// A thread calls this after it has written an operand to shared memory, and before the barrier.
DEVICE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_await() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The compiler does not know that wgmma is asynchronous. This stops it moving uses of `d` across a begin or an await.
template <int COUNT>
DEVICE void pin(Sum (&d)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : SUM(d[i])::"memory");
}

template <int COUNT>
DEVICE void pin(u32 (&a)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(a[i])::"memory");
}

// PTX wants every accumulator register spelled out. UP_TO_N lists those of a width N, after the first four.
#define UP_TO_32(X) X(4, 5, 6, 7) X(8, 9, 10, 11) X(12, 13, 14, 15)
#define UP_TO_64(X) UP_TO_32(X) X(16, 17, 18, 19) X(20, 21, 22, 23) X(24, 25, 26, 27) X(28, 29, 30, 31)
#define UP_TO_80(X) UP_TO_64(X) X(32, 33, 34, 35) X(36, 37, 38, 39)
#define UP_TO_96(X) UP_TO_80(X) X(40, 41, 42, 43) X(44, 45, 46, 47)
#define UP_TO_112(X) UP_TO_96(X) X(48, 49, 50, 51) X(52, 53, 54, 55)
#define UP_TO_128(X) UP_TO_112(X) X(56, 57, 58, 59) X(60, 61, 62, 63)
#define UP_TO_136(X) UP_TO_128(X) X(64, 65, 66, 67)
#define UP_TO_144(X) UP_TO_136(X) X(68, 69, 70, 71)
#define UP_TO_160(X) UP_TO_144(X) X(72, 73, 74, 75) X(76, 77, 78, 79)
#define UP_TO_176(X) UP_TO_160(X) X(80, 81, 82, 83) X(84, 85, 86, 87)
#define NAME(i, j, k, l) ", %" #i ", %" #j ", %" #k ", %" #l
#define BIND(i, j, k, l) , SUM(d[i]), SUM(d[j]), SUM(d[k]), SUM(d[l])
#define INSTRUCTION(N) \
    "wgmma.mma_async.sync.aligned.m64n" #N OF_OPERAND(DEPTH) OF_OPERAND(TYPES) " {%0, %1, %2, %3" UP_TO_##N(NAME) "}, "
#define ACCUMULATORS(N) SUM(d[0]), SUM(d[1]), SUM(d[2]), SUM(d[3]) UP_TO_##N(BIND)

// d[64, N] = a[64, 32 bytes] * b[N, 32 bytes]^T, plus d if `accumulate`. A, B and ADD number the operands after d.
#define DEFINE_WGMMA(N, A, B, ADD)                                                 \
    DEVICE void wgmma(Sum (&d)[N / 2], u64 a, u64 b, bool accumulate) {            \
        asm volatile("{ .reg .pred add;\n setp.ne.b32 add, %" #ADD ", 0;\n"        \
                     INSTRUCTION(N) "%" #A ", %" #B ", add" OF_OPERAND(OPTIONS) "; }" \
                     : ACCUMULATORS(N) : "l"(a), "l"(b), "r"(int(accumulate)));    \
    }
DEFINE_WGMMA(32, 16, 17, 18)
DEFINE_WGMMA(64, 32, 33, 34)
DEFINE_WGMMA(96, 48, 49, 50)
DEFINE_WGMMA(112, 56, 57, 58)
DEFINE_WGMMA(128, 64, 65, 66)
DEFINE_WGMMA(136, 68, 69, 70)
DEFINE_WGMMA(144, 72, 73, 74)
DEFINE_WGMMA(160, 80, 81, 82)
DEFINE_WGMMA(176, 88, 89, 90)

// The same for N = 64, with `a` in four registers.
DEVICE void wgmma(Sum (&d)[32], const u32 (&a)[4], u64 b, bool accumulate) {
    asm volatile("{ .reg .pred add;\n setp.ne.b32 add, %37, 0;\n"
                 INSTRUCTION(64) "{%32, %33, %34, %35}, %36, add, 1, 1, 0; }"
                 : ACCUMULATORS(64) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)));
}

// d[64, 128] += a[64, 16] * b[16, 128], with b not transposed in memory.
DEVICE void wgmma_untransposed(Sum (&d)[64], u64 a, u64 b) {
    asm volatile(INSTRUCTION(128) "%64, %65, 1, 1, 1, 0, 1;" : ACCUMULATORS(128) : "l"(a), "l"(b));
}

// The same, with `a` in four registers.
DEVICE void wgmma_from_registers(Sum (&d)[64], const u32* a, u64 b) {
    asm volatile(INSTRUCTION(128) "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : ACCUMULATORS(128) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// d[64, 128] = a[64, 32] * b[128, 32]^T, plus d if `accumulate`. `a` is unsigned bytes in four registers.
DEVICE void wgmma_unsigned(Sum (&d)[64], const u32 (&a)[4], u64 b, bool accumulate) {
    asm volatile("{ .reg .pred add;\n setp.ne.b32 add, %69, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n128k32.s32.u8.u8 {%0, %1, %2, %3" UP_TO_128(NAME) "}, "
                 "{%64, %65, %66, %67}, %68, add; }"
                 : ACCUMULATORS(128) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)));
}

// Stores eight columns of two accumulators transposed, as the rows `row` to `row + 7` of 128 values each.
template <typename T>
DEVICE void stage_columns(const StagedRows<16, T>& staged, int row, const Packed<T, 8>& x) {
    const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    const int fragment = 2 * warp + lane / 8 % 2 + lane / 16 * 8;
    const u32 to = shared_address(staged.at(lane % 8, fragment)) + row * staged.ROW_BYTES;
    store_transposed(to, x.words[0], x.words[1], x.words[2], x.words[3]);
}

// The same for one accumulator, and rows of 64 values.
template <typename T>
DEVICE void stage_columns(const StagedRows<8, T>& staged, int row, const Packed<T, 4>& x) {
    const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    const u32 to = shared_address(staged.at(lane % 8, 2 * warp + lane / 8 % 2)) + row * staged.ROW_BYTES;
    store_transposed(to, x.words[0], x.words[1]);
}
