// Element types, 128-bit accesses and warp sums. No toolkit header is included, so NVRTC alone compiles this.
// Whatever only NVIDIA cards have stands behind __CUDA_ARCH__.
#pragma once

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

struct bf16 {
    unsigned short bits;
};

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Two floats as BF16, rounded to nearest even, with `low` at the lower address.
DEVICE u32 pack_bf16(float low, float high) {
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

// Eight neighbours in a row, in FP32: what one thread works on at a time.
struct Fragment {
    float values[8];
    DEVICE float& operator[](int i) { return values[i]; }
    DEVICE float operator[](int i) const { return values[i]; }
};

// A fragment as it lies in memory. Copying one is a single 128-bit access for BF16, and two for FP32.
template <typename T>
struct Packed;

template <>
struct Packed<float> {
    float4 low, high;
    DEVICE static Packed of(const Fragment& x) { return {{x[0], x[1], x[2], x[3]}, {x[4], x[5], x[6], x[7]}}; }
    DEVICE Fragment unpack() const { return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}; }
};

template <>
struct Packed<bf16> {
    uint4 pairs;
    DEVICE static Packed of(const Fragment& x) {
        return {{pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])}};
    }
    DEVICE Fragment unpack() const {
        const u32 words[4] = {pairs.x, pairs.y, pairs.z, pairs.w};
        Fragment x;
        UNROLL for (int i = 0; i < 8; ++i)
            x[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
        return x;
    }
};

template <typename T>
DEVICE Packed<T> load_packed(const T* from) { return *reinterpret_cast<const Packed<T>*>(from); }

template <typename T>
DEVICE Fragment load(const T* from) { return load_packed(from).unpack(); }

template <typename T>
DEVICE void store(T* to, const Packed<T>& x) { *reinterpret_cast<Packed<T>*>(to) = x; }

template <typename T>
DEVICE void store(T* to, const Fragment& x) { store(to, Packed<T>::of(x)); }

DEVICE void operator+=(Fragment& x, const Fragment& y) {
    UNROLL for (int i = 0; i < 8; ++i) x[i] += y[i];
}

DEVICE float sum_of_squares(const Fragment& x) {
    float sum = 0;
    UNROLL for (int i = 0; i < 8; ++i) sum += x[i] * x[i];
    return sum;
}

DEVICE float silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

// The value of lane `lane ^ mask`. The whole warp must call it.
template <typename V>
DEVICE V exchange(V value, int mask) {
#ifdef __CUDA_ARCH__
    return __shfl_xor_sync(0xffffffff, value, mask);
#else
    return __shfl_xor(value, mask);
#endif
}

// The sum over each aligned run of `lanes` lanes, a power of two up to 32, in all of them.
template <typename V>
DEVICE V lane_sum(V value, int lanes = 32) {
    UNROLL for (int mask = 16; mask; mask /= 2)
        if (mask < lanes) value += exchange(value, mask);
    return value;
}

// From Hopper on, a kernel is launched while the one before it drains. Every thread calls this before it first
// touches global memory: it waits for that kernel's results, and lets the next one be launched in turn.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
