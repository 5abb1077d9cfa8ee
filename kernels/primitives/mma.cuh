// Warp-wide matrix products, and the copies that feed them: SM75 and later.
#pragma once
#include "primitives/operands.cuh"
#include "primitives/shared.cuh"

constexpr bool HAS_ASYNC_COPIES = __CUDA_ARCH__ >= 800;

// Copies 16 bytes from global to shared memory, or zeros if not `valid`. SM75 has no asynchronous copies.
DEVICE void copy_async(u32 to, const void* from, bool valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Loads four 8x8 matrices; lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void load_matrices(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

DEVICE void load_transposed(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

// d[16, 8] += a[16, 32 bytes] * b[8, 32 bytes]^T, for operands of type T.
// In lane l, d[2h + c] is row l / 4 + 8h and column 2 (l % 4) + c. SM75's smaller instructions take the same registers.
template <typename T, typename D>
DEVICE void mma(D (&d)[4], const u32 (&a)[4], u32 b_low, u32 b_high);

#define DEFINE_MMA(T, D, ...) \
    template <>               \
    DEVICE void mma<T, D>(D (&d)[4], const u32 (&a)[4], u32 b_low, u32 b_high) { __VA_ARGS__; }

#if __CUDA_ARCH__ >= 800
#define M16N8(DEPTH_AND_TYPES, R)                                                                       \
    asm volatile("mma.sync.aligned.m16n8" DEPTH_AND_TYPES                                               \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
                 : R(d[0]), R(d[1]), R(d[2]), R(d[3])                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
#define BYTE_MMA(TYPES) M16N8("k32.row.col.s32" TYPES ".s32", "+r")
DEFINE_MMA(bf16, float, M16N8("k16.row.col.f32.bf16.bf16.f32", "+f"))
DEFINE_MMA(f16, float, M16N8("k16.row.col.f32.f16.f16.f32", "+f"))
DEFINE_MMA(e4m3, float, M16N8("k32.row.col.f32.e4m3.e4m3.f32", "+f"))
#else
#define M16N8K8(first, b)                                                                               \
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"                                     \
                 " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                                 \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[first]), "r"(a[first + 1]), "r"(b))
#define M8N8K16(TYPES, first, a, b)                                                                     \
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32" TYPES ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};"    \
                 : "+r"(d[first]), "+r"(d[first + 1]) : "r"(a), "r"(b))
#define BYTE_MMA(TYPES)                                                                                 \
    M8N8K16(TYPES, 0, a[0], b_low); M8N8K16(TYPES, 2, a[1], b_low);                                     \
    M8N8K16(TYPES, 0, a[2], b_high); M8N8K16(TYPES, 2, a[3], b_high)
DEFINE_MMA(f16, float, M16N8K8(0, b_low); M16N8K8(2, b_high))
#endif
DEFINE_MMA(i8, int, BYTE_MMA(".s8.s8"))
DEFINE_MMA(u8, int, BYTE_MMA(".u8.u8"))
