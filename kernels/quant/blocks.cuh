// GGUF's block formats, with the bits of zimage/formats/blocks.py. Each has VALUES, BYTES, and:
//   decode(block, i)   returns values i to i + 3, where i is a multiple of 4
//   encode(x, block)   writes 32 values, and returns false if the format cannot hold them. A whole warp must call it.
// The formats with blocks of 256 can only be decoded.
#pragma once
#include "quant/codes.cuh"

struct Block : Values<32>, Range {
    template <typename T>
    DEVICE explicit Block(const Packed<T, 32>& x) : Values<32>(x.unpack()), Range(range_of(x)) {}

    // Returns the value that is furthest from 0, with its sign. In a tie, it is the first.
    DEVICE float signed_peak() const {
        float peak = fabsf(most) > fabsf(least) ? most : least;
        if (most == -least)
            UNROLL for (int i = 31; i >= 0; --i) peak = fabsf(values[i]) == fabsf(most) ? values[i] : peak;
        return peak;
    }
};

DEVICE Quad operator*(Quad x, float scale) {
    UNROLL for (int i = 0; i < 4; ++i) x[i] = __fmul_rn(x[i], scale);
    return x;
}

DEVICE Quad operator+(Quad x, float offset) {
    UNROLL for (int i = 0; i < 4; ++i) x[i] += offset;
    return x;
}

template <int VALUE_COUNT, int BYTE_COUNT>
struct Format {
    static constexpr int VALUES = VALUE_COUNT, BYTES = BYTE_COUNT;
    using Unit = typename Choose<BYTES % 4 == 0, u32, typename Choose<BYTES % 2 == 0, u16, u8>::Type>::Type;

    DEVICE static u32 word(const u8* at) {
        u32 bits = 0;
        UNROLL for (int i = 0; i < 4; i += sizeof(Unit)) bits |= u32(*reinterpret_cast<const Unit*>(at + i)) << 8 * i;
        return bits;
    }
    DEVICE static void write_word(u8* at, u32 bits) {
        UNROLL for (int i = 0; i < 4; i += sizeof(Unit)) *reinterpret_cast<Unit*>(at + i) = bits >> 8 * i;
    }
    DEVICE static float half(const u8* at) { return f16::unpack(*reinterpret_cast<const u16*>(at), false); }
    DEVICE static bool write_half(u8* at, float x) {
        *reinterpret_cast<u16*>(at) = f16::pack(x, 0);
        return fabsf(x) < 65520;
    }
    // Returns field i. Within each RUN of bytes, field j is in byte j % RUN, from bit (j / RUN) * BITS upwards.
    template <int BITS, int RUN>
    DEVICE static u32 field(const u8* at, u32 i) {
        return at[i / (RUN * 8 / BITS) * RUN + i % RUN] >> i / RUN % (8 / BITS) * BITS & (1 << BITS) - 1;
    }
    // Returns fields i to i + 3, one in each byte.
    template <int BITS, int RUN>
    DEVICE static u32 fields(const u8* at, u32 i) {
        constexpr u32 MASK = ((1 << BITS) - 1) * 0x01010101;
        return word(at + i / (RUN * 8 / BITS) * RUN + i % RUN) >> i / RUN % (8 / BITS) * BITS & MASK;
    }

    // A block of 32 values ends with 16 bytes of nibbles. With five bits, 4 bytes of fifth bits come before those.
    template <int BITS>
    DEVICE static u32 codes(const u8* block, u32 i) {
        const u32 nibbles = fields<4, 16>(block + BYTES - 16, i);
        return BITS == 4 ? nibbles : nibbles | (block[BYTES - 20 + i / 8] >> i % 8 & 15) * 0x02040810 & 0x10101010;
    }
    template <int BITS>
    DEVICE static void write_codes(u8* block, Packed<u8, 32> codes) {
        u32 *quads = codes.words, fifths = 0;
        if (BITS == 5) {
            UNROLL for (int i = 0; i < 8; ++i) {
                fifths |= (quads[i] >> 4 & 0x01010101) * 0x10204080 >> 28 << 4 * i;
                quads[i] &= 0x0f0f0f0f;
            }
            write_word(block + BYTES - 20, fifths);
        }
        UNROLL for (int i = 0; i < 4; ++i) write_word(block + BYTES - 16 + 4 * i, quads[i] | quads[i + 4] << 4);
    }
};

// Returns (code - centre) * scale for four one-byte codes.
DEVICE Quad scaled(u32 codes, float centre, float scale) { return from_bytes(codes, centre) * scale; }

// Returns a word whose lowest byte is floor(x), for x from 0 to 255.
DEVICE u32 truncated(float x) { return __float_as_uint(__fadd_rz(x, 0x1p23f)); }

// ggml multiplies by the inverse instead of dividing, which decides how ties round.
DEVICE float inverse_of(float scale) { return fabsf(scale) <= 0x1p-128f ? 0 : __frcp_rn(scale); }

struct q8_0 : Format<32, 34> {
    DEVICE static Quad decode(const u8* block, u32 i) {
        return scaled(word(block + 2 + i) ^ 0x80808080, 128, half(block));
    }
    DEVICE static bool encode(const Block& x, u8* block) {
        const float scale = x.size() / 127, inverse = inverse_of(scale);
        const auto codes = to_bytes(x, [&](float value) {
            return int(__fadd_rz(__fmul_rn(value, inverse), copysignf(0.5f, value)));  // Ties go away from zero.
        });
        UNROLL for (int i = 0; i < 8; ++i) write_word(block + 2 + 4 * i, codes.words[i]);
        return write_half(block, scale);
    }
};

template <int BITS, typename Base = Format<32, 2 + 4 * BITS>>
struct Centred : Base {
    static constexpr float MIDDLE = 1 << BITS - 1;

    DEVICE static Quad decode(const u8* block, u32 i) {
        return scaled(Base::template codes<BITS>(block, i), MIDDLE, Base::half(block));
    }
    DEVICE static bool encode(const Block& x, u8* block) {
        const float scale = x.signed_peak() * (-1 / MIDDLE), inverse = inverse_of(scale);
        auto codes = to_bytes(x, [&](float value) { return truncated(__fmul_rn(value, inverse) + (MIDDLE + 0.5f)); });
        UNROLL for (u32& quad : codes.words) quad -= quad >> BITS & 0x01010101;  // This clamps 2^BITS, from -peak.
        Base::template write_codes<BITS>(block, codes);
        return Base::write_half(block, scale);
    }
};
using q4_0 = Centred<4>;
using q5_0 = Centred<5>;

template <int BITS, typename Base = Format<32, 4 + 4 * BITS>>
struct Ranged : Base {
    DEVICE static Quad decode(const u8* block, u32 i) {
        return scaled(Base::template codes<BITS>(block, i), 0, Base::half(block)) + Base::half(block + 2);
    }
    DEVICE static bool encode(const Block& x, u8* block) {
        const float least = x.least, scale = (x.most - least) / ((1 << BITS) - 1), inverse = inverse_of(scale);
        Base::template write_codes<BITS>(
            block, to_bytes(x, [&](float value) { return truncated(__fmul_rn(value - least, inverse) + 0.5f); }));
        return Base::write_half(block, scale) & Base::write_half(block + 2, least);
    }
};
using q4_1 = Ranged<4>;
using q5_1 = Ranged<5>;

struct Iq4 {
    DEVICE static constexpr int level(int code) {
        constexpr int LEVELS[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
        return LEVELS[code];
    }
    // Returns level + 128 for four codes. The table fills four registers, and one __byte_perm reads two of them.
    DEVICE static u32 levels(u32 codes) {
        u32 table[4] = {};
        UNROLL for (int code = 0; code < 16; ++code) table[code / 4] |= u32(level(code) + 128) << code % 4 * 8;
        const u32 low = codes & 0x07070707, selector = __byte_perm(low | low >> 4, 0, 0x20);
        const u32 upper = (codes >> 3 & 0x01010101) * 255;
        return __byte_perm(table[0], table[1], selector) & ~upper | __byte_perm(table[2], table[3], selector) & upper;
    }
};

// Finds the nearest level without a search. With h = ceil(2 * x / scale), which is from -255 to 256, a value is in
// bucket (h + 255) / 16. Each of the 32 buckets has at most one edge between two levels. Lane b holds the bias of
// bucket b, chosen so that bits 4 to 7 of h + bias are the value's code.
struct Iq4Buckets {
    float biases[32] = {};

    DEVICE constexpr Iq4Buckets() {
        for (int bucket = 0; bucket < 32; ++bucket) {
            const int start = 16 * bucket - 255;
            biases[bucket] = ROUNDER - start;
            for (int code = 0; code < 15; ++code) {
                const int past_edge = start + 15 - Iq4::level(code) - Iq4::level(code + 1);
                biases[bucket] += past_edge < 0 ? 0 : past_edge > 16 ? 16 : past_edge;
            }
        }
    }
};
__device__ constexpr Iq4Buckets IQ4_BUCKETS;

struct iq4_nl : Format<32, 18> {
    DEVICE static Quad decode(const u8* block, u32 i) {
        return scaled(Iq4::levels(codes<4>(block, i)), 128, half(block));
    }
    DEVICE static bool encode(const Block& x, u8* block) {
        const float bias = IQ4_BUCKETS.biases[threadIdx.x % 32];
        const bool fits = write_half(block, x.signed_peak() / Iq4::level(0));
        const float to_halves = 2 * inverse_of(half(block));
        Values<32> halves;
        UNROLL for (int i = 0; i < 32; ++i) halves[i] = __fmul_rn(x[i], to_halves);
        if (x.size() * fabsf(to_halves) > 255)  // This happens only if a subnormal scale was rounded far down.
            UNROLL for (float& value : halves.values) value = fminf(fmaxf(value, -255), 255);
        auto codes = to_bytes(halves, [&](float value) {
            const u32 bucket = __float_as_uint(__fadd_ru(value, 16 * ROUNDER + 240));
            return __float_as_uint(__fadd_ru(value, __shfl_sync(0xffffffff, bias, bucket)));
        });
        UNROLL for (u32& quad : codes.words) quad = quad >> 4 & 0x0f0f0f0f;
        write_codes<4>(block, codes);
        return fits;
    }
};

struct mxfp4 : Format<32, 17> {
    DEVICE static Quad decode(const u8* block, u32 i) {
        return e2m1::decode(codes<4>(block, i)) * __uint_as_float(max(block[0] << 23, 1 << 22));
    }
    DEVICE static bool encode(const Block& x, u8* block) {
        const int exponent = max(int(__float_as_uint(x.size()) >> 23) - 2, 0);
        const float inverse = __uint_as_float((254 - exponent) << 23);
        block[0] = exponent;
        Packed<u8, 32> codes;
        UNROLL for (int i = 0; i < 32; i += 4)
            codes.words[i / 4] = e2m1::encode({x[i], x[i + 1], x[i + 2], x[i + 3]}, inverse);
        write_codes<4>(block, codes);
        return true;
    }
};

struct q2_k : Format<256, 84> {
    DEVICE static Quad decode(const u8* block, u32 i) {
        const int factors = block[i / 16];
        return scaled(fields<2, 32>(block + 16, i), 0, half(block + 80) * (factors & 15)) +
               -__fmul_rn(half(block + 82), factors >> 4);
    }
};

struct q3_k : Format<256, 110> {
    DEVICE static Quad decode(const u8* block, u32 i) {
        const int factor = field<4, 8>(block + 96, i / 16) | field<2, 4>(block + 104, i / 16) << 4;
        const u32 codes = fields<2, 32>(block + 32, i) | fields<1, 32>(block, i) << 2;
        return scaled(codes, 4, half(block + 108) * (factor - 32));
    }
};

template <int BITS, typename Base = Format<256, 16 + 32 * BITS>>
struct Q4OrQ5K : Base {
    DEVICE static Quad decode(const u8* block, u32 i) {
        const u32 shift = i / 32 % 4 * 8, halves = Base::word(block);
        const u32 a = Base::word(block + 4) >> shift, b = Base::word(block + 8) >> shift;
        const u32 c = Base::word(block + 12) >> shift;
        const u32 factor = i < 128 ? a & 63 : a >> 2 & 48 | c & 15;
        const u32 offset = i < 128 ? b & 63 : b >> 2 & 48 | c >> 4 & 15;
        u32 codes = Base::template fields<4, 32>(block + Base::BYTES - 128, i);
        if (BITS == 5) codes |= Base::template fields<1, 32>(block + 16, i) << 4;
        return scaled(codes, 0, f16::unpack(halves, false) * factor) + -__fmul_rn(f16::unpack(halves, true), offset);
    }
};
using q4_k = Q4OrQ5K<4>;
using q5_k = Q4OrQ5K<5>;

struct q6_k : Format<256, 210> {
    DEVICE static Quad decode(const u8* block, u32 i) {
        const u32 codes = fields<4, 64>(block, i) | fields<2, 32>(block + 128, i) << 4;
        return scaled(codes, 32, half(block + 208) * i8(block[192 + i / 16]));
    }
};

struct iq4_xs : Format<256, 136> {
    DEVICE static Quad decode(const u8* block, u32 i) {
        const int factor = field<4, 1>(block + 4, i / 32) | field<2, 1>(block + 2, i / 32) << 4;
        return scaled(Iq4::levels(fields<4, 16>(block + 8, i)), 128, half(block) * (factor - 32));
    }
};
