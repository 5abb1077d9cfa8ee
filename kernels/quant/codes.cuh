// One-byte codes and exact division, with the bits of zimage/formats/numbers.py. None needs FP8 or FP4 hardware.
// Here and in the files that use this one, __fmul_rn keeps a product from being fused into the sum after it.
#pragma once
#include "primitives/indexing.cuh"

// A value's size is its absolute value. Sizes have the same order as their bits, with infinity and NaN above the rest.
DEVICE u32 size_bits(float x) { return __float_as_uint(x) & 0x7fffffff; }
constexpr u32 INFINITY_BITS = 0x7f800000;

// Returns the bits of the largest size. Two 16-bit values are compared at once.
template <typename T, int N>
DEVICE u32 peak_bits(const Packed<T, N>& x) {
    u32 peak = 0;
#if __CUDA_ARCH__ >= 900
    if constexpr (sizeof(T) == 2 && N > 1) {
        UNROLL for (u32 pair : x.words) asm("max.u16x2 %0, %0, %1;" : "+r"(peak) : "r"(pair & 0x7fff7fff));
        return __float_as_uint(T::unpack(max(peak, peak << 16), true));
    } else
#endif
    {
        const Values<N> values = x.unpack();
        UNROLL for (int i = 0; i < N; ++i) peak = max(peak, size_bits(values[i]));
        return peak;
    }
}

// The minimum and maximum of some values, where -0 is below 0. If any value is NaN, so is one of the two.
struct Range {
    float least, most;

    DEVICE float size() const { return __uint_as_float(max(size_bits(least), size_bits(most))); }
};

// Compares the values' bits as integers, where negative floats are in reverse order. Hopper compares three pairs of
// 16-bit integers in one instruction.
template <typename T, int N>
DEVICE Range range_of(const Packed<T, N>& x) {
    u32 top = 0;
    i32 high = 1 << 31, low = ~high;
#if __CUDA_ARCH__ >= 900
    if constexpr (sizeof(T) == 2) {
        top = high = low = x.words[0];
        UNROLL for (int i = 1; i < N / 2; ++i)
            asm("max.u16x2 %0, %0, %3;\n max.s16x2 %1, %1, %3;\n min.s16x2 %2, %2, %3;"
                : "+r"(top), "+r"(high), "+r"(low) : "r"(x.words[i]));
        top = max(top, top << 16), high = max(high, high << 16), low = min(low, low << 16);
        return {T::unpack(i32(top) < 0 ? top : low, true), T::unpack(high < 0 ? low : high, true)};
    } else
#endif
    {
        const Values<N> values = x.unpack();
        UNROLL for (float value : values.values) {
            const u32 bits = __float_as_uint(value);
            top = max(top, bits), high = max(high, i32(bits)), low = min(low, i32(bits));
        }
        return {__uint_as_float(i32(top) < 0 ? top : low), __uint_as_float(high < 0 ? low : high)};
    }
}

// Packs the lowest byte of `code_of(value)` for each value.
template <int N, typename CodeOf>
DEVICE Packed<u8, N> to_bytes(const Values<N>& x, CodeOf code_of) {
    Packed<u8, N> codes;
    UNROLL for (int i = 0; i < N; i += 4)
        codes.words[i / 4] = __byte_perm(__byte_perm(code_of(x[i]), code_of(x[i + 1]), 0x40),
                                         __byte_perm(code_of(x[i + 2]), code_of(x[i + 3]), 0x40), 0x5410);
    return codes;
}

// Returns byte - centre for four bytes. Putting a byte in the low bits of the float 2^23 makes 2^23 + byte.
DEVICE Quad from_bytes(u32 codes, float centre) {
    Quad x;
    UNROLL for (int i = 0; i < 4; ++i)
        x[i] = __uint_as_float(__byte_perm(codes, 0x4b000000, 0x7440 + i)) - (0x1p23f + centre);
    return x;
}

// Adding this to a small number rounds it to nearest even, and leaves that integer in the lowest bits.
constexpr float ROUNDER = 0x1.8p23f;

// Each struct below turns a Quad into four bytes and back. It rounds to nearest even, and clamps to LARGEST.
struct int8 {
    static constexpr float LARGEST = 127;

    DEVICE static float clamped(float unit) {
#if __CUDA_ARCH__ >= 860
        asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(unit) : "f"(LARGEST));  // It limits the size, and keeps the sign.
        return unit;
#else
        return fmaxf(fminf(unit, LARGEST), -LARGEST);
#endif
    }
    DEVICE static u32 encode(const Quad& x) {
        return to_bytes(x, [](float unit) { return __float_as_uint(clamped(unit) + ROUNDER); }).words[0];
    }
    // Returns the codes of x * inverse, which must lie within LARGEST, since none is clamped.
    template <int N>
    DEVICE static Packed<u8, N> encode_scaled(const Values<N>& x, float inverse) {
        return to_bytes(x, [&](float value) { return __float_as_uint(fmaf(value, inverse, ROUNDER)); });
    }
    DEVICE static Quad decode(u32 codes) { return from_bytes(codes ^ 0x80808080, 128); }
};

struct e2m1 {
    static constexpr float LARGEST = 6;

    // Returns the codes of x * power, where `power` is a power of two. For a size s, the code is the rounded
    // min(2s, s + 2, clamp(s / 2 + 4, 6, 7)). The clamp is a saturation, which costs no instruction. Each term is
    // computed at half its value, so that no slope overflows.
    DEVICE static u32 encode(const Quad& x, float power = 1) {
        constexpr float ZERO = ROUNDER / 2;
        u32 sizes = 0 - __float_as_uint(ZERO) * 0x01010101;  // This cancels the four ZEROs that are added below.
        UNROLL for (int i = 0; i < 4; ++i) {
            const auto line = [&](float slope, float start) { return fmaf(fabsf(x[i]), slope * power, start); };
            const u32 last = __float_as_uint(fmaf(__saturatef(line(0.5f, -2)), 0.5f, ZERO + 3));
            sizes += min(min(__float_as_uint(line(1, ZERO)), __float_as_uint(line(0.5f, ZERO + 1))), last) << 8 * i;
        }
        const auto tops = [&](int i) { return __byte_perm(__float_as_uint(x[i]), __float_as_uint(x[i + 1]), 0x73); };
        return sizes | __byte_perm(tops(0), tops(2), 0x5410) >> 4 & 0x08080808;
    }
    // With its bits moved into an FP16, a code equals its value times 2^-14, and that holds for subnormals too.
    DEVICE static Quad decode(u32 codes) {
        const u32 tops = codes << 1 & 0x0e0e0e0e | codes << 4 & 0x80808080;
        Quad x = Packed<f16, 4>{__byte_perm(tops, 0, 0x1404), __byte_perm(tops, 0, 0x3424)}.unpack();
        UNROLL for (float& value : x.values) value = __fmul_rn(value, 0x1p14f);
        return x;
    }
};

// This is E4M3. `encode_one` and `decode_one` serve cards without FP8 instructions, and NVFP4's scales on every card.
struct fp8 {
    static constexpr float LARGEST = 448;

    // It adds a power of two whose last bit is worth one E4M3 step. That rounds, and leaves the steps in the low bits.
    DEVICE static u32 encode_one(float x) {
        const float size = fminf(fabsf(x), LARGEST);
        const u32 exponent = max(__float_as_uint(size) & INFINITY_BITS, 121u << 23), big = exponent + (20 << 23);
        const u32 steps = __float_as_uint(size + __uint_as_float(big)) - big;
        return steps + (exponent >> 20) - (121 << 3) | __float_as_uint(x) >> 31 << 7;
    }
    DEVICE static float decode_one(u32 code) {
        return __uint_as_float((code & 127) == 127 ? 0x7fffffff : (code & 127) << 20 | code >> 7 << 31) * 0x1p120f;
    }
    DEVICE static u32 encode(const Quad& x) {
#if __CUDA_ARCH__ >= 890
        u32 codes;
        asm("{ .reg .b16 a, b;\n cvt.rn.satfinite.e4m3x2.f32 a, %2, %1;\n cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;\n"
            "mov.b32 %0, {a, b}; }" : "=r"(codes) : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
        return codes;
#else
        return to_bytes(x, [](float unit) { return encode_one(unit); }).words[0];
#endif
    }
    DEVICE static Quad decode(u32 codes) {
#if __CUDA_ARCH__ >= 890
        Packed<f16, 4> halves;
        asm("{ .reg .b16 a, b;\n mov.b32 {a, b}, %2;\n cvt.rn.f16x2.e4m3x2 %0, a;\n cvt.rn.f16x2.e4m3x2 %1, b; }"
            : "=r"(halves.words[0]), "=r"(halves.words[1]) : "r"(codes));
        return halves.unpack();
#else
        return {decode_one(codes), decode_one(codes >> 8), decode_one(codes >> 16), decode_one(codes >> 24)};
#endif
    }
};

// Returns the codes of N values, each in the units that `units_of` gives.
template <typename Code, int N, typename UnitsOf>
DEVICE Packed<u8, N> encode_all(const Values<N>& x, UnitsOf units_of) {
    Packed<u8, N> codes;
    UNROLL for (int i = 0; i < N; i += 4) {
        Quad units = {};
        UNROLL for (int j = 0; j < 4 && j < N; ++j) units[j] = units_of(x[i + j]);
        codes.words[i / 4] = Code::encode(units);
    }
    return codes;
}

// Returns N values from `quad_at(0)`, `quad_at(4)` and so on.
template <int N, typename QuadAt>
DEVICE Values<N> join_quads(QuadAt quad_at) {
    Values<N> x;
    UNROLL for (int i = 0; i < N; i += 4) {
        const Quad quad = quad_at(i);
        UNROLL for (int j = 0; j < 4 && j < N; ++j) x[i + j] = quad[j];
    }
    return x;
}

// Computes x / scale, correctly rounded, for many x of about the scale's size. It multiplies by the inverse and
// corrects the product once, by Markstein's method. `boost` is a power of two that first moves x and the scale away
// from underflow and overflow. If the scale is 0, the caller must write zeros.
struct alignas(16) Units {
    float boost, scale, inverse;

    Units() = default;
    DEVICE explicit Units(float unboosted) {
        boost = fabsf(unboosted) < 0x1p-40f ? 0x1p64f : fabsf(unboosted) > 0x1p40f ? 0x1p-64f : 1;
        scale = unboosted * boost;
        inverse = scale == 0 ? 0 : __frcp_rn(scale);
    }
    DEVICE float of(float x) const { return of_boosted(__fmul_rn(x, boost)); }
    DEVICE float of_boosted(float x) const {
        const float guess = __fmul_rn(x, inverse);
        return fmaf(-fmaf(guess, scale, -x), inverse, guess);
    }
};

// Rounding can take the largest finite value a little further, which must not make it infinite.
template <typename T> constexpr float LARGEST_FINITE = 0x1.fffffep127f;
template <> constexpr float LARGEST_FINITE<bf16> = 0x1.fep127f;
template <> constexpr float LARGEST_FINITE<f16> = 65504;

template <typename T, int N>
DEVICE Packed<T, N> pack_finite(Values<N> x) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(T) == 2 && N > 1) {
        Packed<T, N> packed;
        UNROLL for (int i = 0; i < N; i += 2) {
            u32& word = packed.words[i / 2];
            if (LARGEST_FINITE<T> == 65504)
                asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(x[i + 1]), "f"(x[i]));
            else
                asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(x[i + 1]), "f"(x[i]));
        }
        return packed;
    } else
#endif
    {
        UNROLL for (int i = 0; i < N; ++i)
            if (fabsf(x[i]) > LARGEST_FINITE<T>) x[i] = copysignf(LARGEST_FINITE<T>, x[i]);
        return Packed<T, N>::of(x);
    }
}

// Tells the host of bad input. In a graph the host cannot check the flag, so the kernel traps instead.
struct Alarm {
    int* raised;

    DEVICE void raise() const {
        if (raised) *raised = 1;
        else __trap();
    }
};
