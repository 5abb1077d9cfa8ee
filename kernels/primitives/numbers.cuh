// Element types, 128-bit accesses and warp sums. No toolkit header is included, so NVRTC or hipRTC alone compiles this.
// Instructions that only NVIDIA cards have are guarded by __CUDA_ARCH__, and AMD's by __AMDGCN__.
// A warp is always 32 neighbouring threads. On an AMD card with 64 lanes, each half of a wavefront is one warp.
#pragma once

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned int;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// A GRID_CONSTANT parameter is read where it lies, and not copied for each thread. AMD's compiler needs no hint for it.
#ifdef __CUDA_ARCH__
#define GRID_CONSTANT __grid_constant__
#define OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)
#else
#define GRID_CONSTANT
#define OFFSET_OF(type, field) __builtin_offsetof(type, field)
#endif

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <bool FIRST, typename A, typename B>
struct Choose { using Type = A; };
template <typename A, typename B>
struct Choose<false, A, B> { using Type = B; };

template <typename A, typename B> constexpr bool IS_SAME = false;
template <typename A> constexpr bool IS_SAME<A, A> = true;

// `pack` rounds two floats to nearest even, with `low` at the lower address. `unpack` reads one of them back.
struct bf16 {
    u16 bits;

    DEVICE static u32 pack(float low, float high) {
#if __CUDA_ARCH__ >= 800
        u32 packed;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
        return packed;
#else
        auto round = [](float x) -> u32 {
            const u32 bits = __float_as_uint(x);
            return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        };
        return round(low) | round(high) << 16;
#endif
    }
    DEVICE static float unpack(u32 pair, bool high) { return __uint_as_float(high ? pair & 0xffff0000 : pair << 16); }
};

struct f16 {
    u16 bits;

    DEVICE static u32 pack(float low, float high) {
        u32 packed;
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
#elif defined(__CUDA_ARCH__)
        asm("{ .reg .f16 a, b;\n cvt.rn.f16.f32 a, %1;\n cvt.rn.f16.f32 b, %2;\n mov.b32 %0, {a, b}; }"
            : "=r"(packed) : "f"(low), "f"(high));
#else
        packed = __builtin_bit_cast(u16, _Float16(low)) | __builtin_bit_cast(u16, _Float16(high)) << 16;
#endif
        return packed;
    }
    DEVICE static float unpack(u32 pair, bool high) {
        const u16 bits = high ? pair >> 16 : pair;
#ifdef __CUDA_ARCH__
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
#else
        return __builtin_bit_cast(_Float16, bits);
#endif
    }
};

// N neighbouring values of a row in FP32, which one thread works on together. A fragment is eight values.
template <int N>
struct Values {
    float values[N];
    DEVICE float& operator[](int i) { return values[i]; }
    DEVICE float operator[](int i) const { return values[i]; }
};
using Fragment = Values<8>;
using Quad = Values<4>;

// N values as they lie in memory. The alignment lets the compiler copy them with its widest accesses.
template <typename T, int N = 8>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Packed {
    u32 words[N * sizeof(T) / 4];

    DEVICE static Packed of(const Values<N>& x) {
        Packed packed;
        UNROLL for (int i = 0; i < N * sizeof(T) / 4; ++i) {
            if constexpr (sizeof(T) == 4) packed.words[i] = __float_as_uint(x[i]);
            else packed.words[i] = T::pack(x[2 * i], x[2 * i + 1]);
        }
        return packed;
    }
    DEVICE Values<N> unpack() const {
        Values<N> x;
        UNROLL for (int i = 0; i < N; ++i) {
            if constexpr (sizeof(T) == 4) x[i] = __uint_as_float(words[i]);
            else x[i] = T::unpack(words[i / 2], i % 2);
        }
        return x;
    }
};

// A single value, for data that is not aligned.
template <typename T>
struct Packed<T, 1> {
    typename Choose<sizeof(T) == 4, u32, typename Choose<sizeof(T) == 2, u16, u8>::Type>::Type words[1];

    DEVICE static Packed of(const Values<1>& x) {
        Packed packed;
        packed.words[0] = Packed<T, 2>::of({x[0], 0}).words[0];
        return packed;
    }
    DEVICE Values<1> unpack() const { return {Packed<T, 2>{words[0]}.unpack()[0]}; }
};

template <int N = 8, typename T>
DEVICE Packed<T, N> load_packed(const T* from) { return *reinterpret_cast<const Packed<T, N>*>(from); }

// Loads 16 bytes that will not be read again soon. L2 evicts them first, and so keeps more of the kernel's results.
template <int N, typename T>
DEVICE Packed<T, N> load_once(const T* from) {
    static_assert(N * sizeof(T) == 16, "the instruction loads four words");
#ifdef __CUDA_ARCH__
    Packed<T, N> x;
    asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.words[0]), "=r"(x.words[1]), "=r"(x.words[2]), "=r"(x.words[3]) : "l"(from));
    return x;
#else
    return load_packed<N>(from);
#endif
}

template <typename T>
DEVICE Fragment load(const T* from) { return load_packed(from).unpack(); }

template <typename T, int N>
DEVICE void store(T* to, const Packed<T, N>& x) { *reinterpret_cast<Packed<T, N>*>(to) = x; }

// Stores to global memory. It is written in PTX, since the compiler splits some 16-byte stores into words.
template <typename T, int N>
DEVICE void store_global(T* to, const Packed<T, N>& x) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(x) == 16)
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                     ::"l"(to), "r"(x.words[0]), "r"(x.words[1]), "r"(x.words[2]), "r"(x.words[3]) : "memory");
    else
#endif
        store(to, x);
}

// Asks L2 for values that a later block will read, so that memory stays busy while this one computes.
// They must be whole, aligned runs of 16 bytes. More than about 4 MB ahead, they are evicted before they are used.
template <typename T>
DEVICE void prefetch(const T* from, u32 count) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(u32(count * sizeof(T))));
#endif
}

// Prefetches the `count` values that lie BYTES_AHEAD after thread 0's `from`, if they end within `left` values of it.
template <int BYTES_AHEAD, typename T>
DEVICE void prefetch_ahead(const T* from, u32 count, i64 left) {
    constexpr int AHEAD = BYTES_AHEAD / sizeof(T);
    if (threadIdx.x == 0 && AHEAD + count <= left) prefetch(from + AHEAD, count);
}

template <typename T>
DEVICE void store(T* to, const Fragment& x) { store(to, Packed<T>::of(x)); }

template <int N>
DEVICE void operator+=(Values<N>& x, const Values<N>& y) {
    UNROLL for (int i = 0; i < N; ++i) x[i] += y[i];
}

template <int N>
DEVICE Values<N> operator*(Values<N> x, const Values<N>& y) {
    UNROLL for (int i = 0; i < N; ++i) x[i] *= y[i];
    return x;
}

template <int N>
DEVICE Values<N> operator*(Values<N> x, float factor) {
    UNROLL for (float& value : x.values) value *= factor;
    return x;
}

template <int N>
DEVICE float sum_of_squares(const Values<N>& x) {
    float sum = 0;
    UNROLL for (int i = 0; i < N; ++i) sum += x[i] * x[i];
    return sum;
}

// The next two functions are like __expf and __fdividef, but faster, since numbers below 2^-126 simply become 0.
constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float exp2_approx(float x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#elif defined(__AMDGCN__)
    return __builtin_amdgcn_exp2f(x);
#else
    return exp2f(x);
#endif
}

DEVICE float inverse_approx(float x) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#elif defined(__AMDGCN__)
    return __builtin_amdgcn_rcpf(x);
#else
    return 1 / x;
#endif
}

// Returns a * b, which is rounded before anything is added to it. HIP's __fmul_rn does not promise that.
DEVICE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fmul_rn(a, b);
#else
#pragma clang fp contract(off)
    return a * b;
#endif
}

// Returns the value of lane `lane ^ mask`. The whole warp must call it.
template <typename V>
DEVICE V exchange(V value, int mask) {
#ifdef __CUDA_ARCH__
    return __shfl_xor_sync(0xffffffff, value, mask);
#else
    return __shfl_xor(value, mask);
#endif
}

// The compiler does not reorder shuffles. Exchanging several values together lets their latencies overlap.
template <int N>
DEVICE Values<N> exchange(Values<N> x, int mask) {
    UNROLL for (int i = 0; i < N; ++i) x[i] = exchange(x[i], mask);
    return x;
}

// Gives every lane the sum over its aligned group of `lanes` lanes, which is a power of two up to 32.
template <typename V>
DEVICE V lane_sum(V value, int lanes = 32) {
    UNROLL for (int mask = 16; mask; mask /= 2)
        if (mask < lanes) value += exchange(value, mask);
    return value;
}

DEVICE u32 lane_max(u32 value, int lanes = 32) {
#if __CUDA_ARCH__ >= 800
    if (lanes == 32) return __reduce_max_sync(0xffffffff, value);
#endif
    UNROLL for (int mask = 16; mask; mask /= 2)
        if (mask < lanes) value = max(value, exchange(value, mask));
    return value;
}

// Each reduction has its own `partials`, so one barrier is enough: it keeps them from being read too early.
template <typename V, typename Reduce>
DEVICE V block_reduce(V value, V (&partials)[32], Reduce over_lanes) {
    value = over_lanes(value);
    if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = value;
    __syncthreads();
    return over_lanes(threadIdx.x % 32 < blockDim.x / 32 ? partials[threadIdx.x % 32] : V(0));
}

DEVICE float block_sum(float value, float (&partials)[32]) {
    return block_reduce(value, partials, [](float each) { return lane_sum(each); });
}

DEVICE u32 block_max(u32 value, u32 (&partials)[32]) {
    return block_reduce(value, partials, [](u32 each) { return lane_max(each); });
}

// From Hopper on, a kernel may start while the previous one is ending. Every thread calls this before it first
// touches global memory: it waits for that kernel's results, and lets the next one be launched in turn.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
