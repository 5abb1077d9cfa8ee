// Attention in eight bits, for unmasked heads of 128: what its three kernels share.
//
// q and k get the same fixed signs and Hadamard matrix, which spread outliers and leave the scores as they are. A query
// has a scale of its own. Keys and values are cut into tiles of KEYS tokens: a tile's keys have four scales, and its
// values one for each channel. p is unsigned, and relative to the row's largest score in that tile, so a few large
// scores elsewhere cost it no precision. The integer sums of a tile are exact, and are added up in FP32.
//
// A warp has 16 queries. A thread has rows l / 4 and l / 4 + 8 of them, where l is its lane, and a quarter of the keys
// or channels. Tiles are laid out so that the quarter is made of runs, and no value moves between lanes.
#pragma once
#include "attention/work.cuh"
#include "primitives/shared.cuh"
#include "quant/codes.cuh"

using T = ELEMENT;

constexpr int UNIT_THREADS = UNIT_QUERIES / 16 * 32;
constexpr float LOG2_255 = 7.994353436858858f;
// The Hadamard matrix is not normalised, so it multiplies a score by HEAD_DIM.
constexpr float SCORE_SCALE = LOG2_E / 11.313708498984761f / HEAD_DIM;

// Rows of 128 codes, with the 128-byte swizzle that both ldmatrix and wgmma read without bank conflicts.
DEVICE u32 swizzled(u32 row, u32 column) { return row * 128 + (column ^ row % 8 * 16); }

// A tile lies in global memory just as it does in shared memory.
struct alignas(1024) Tile {
    u8 keys[KEYS * HEAD_DIM];  // Of each 16 keys, key 4c + 2n + e is in row 8n + 2c + e.
    u8 values[HEAD_DIM * KEYS];  // Transposed, and plus 128. Of each 32 channels, 8c + 2n + e is in row 8n + 2c + e.
    float value_scales[HEAD_DIM];
    float key_scales[4];  // There is one for each c.
};
constexpr int USED_TILE_BYTES = 2 * KEYS * HEAD_DIM + 4 * (HEAD_DIM + 4);
static_assert(KEYS == 128 && sizeof(Tile) == TILE_BYTES, "the launcher allocates the tiles");

DEVICE int quad_lane() { return threadIdx.x % 4; }

// One head of one token, spread over four lanes: run j holds the eight channels from 32j + 8 * quad_lane() on.
struct Head {
    Values<32> x;

    DEVICE static int channel(int run) { return 32 * run + 8 * quad_lane(); }
    DEVICE explicit Head(const T* head) {
        UNROLL for (int run = 0; run < 4; ++run) {
            const Fragment values = load(head + channel(run));
            UNROLL for (int i = 0; i < 8; ++i) x[8 * run + i] = values[i];
        }
    }
    DEVICE void rotate() {
        constexpr u32 SIGN_WORDS[] = {SIGNS_0, SIGNS_1, SIGNS_2, SIGNS_3};
        UNROLL for (int i = 0; i < 32; ++i) {
            const u32 signs = SIGN_WORDS[i / 8] >> 8 * quad_lane();
            x[i] = __uint_as_float(__float_as_uint(x[i]) ^ signs << 31 - i % 8 & 0x80000000);
        }
        UNROLL for (int bit = 1; bit < 32; bit *= 2)
            UNROLL for (int i = 0; i < 32; ++i)
                if (!(i & bit)) {
                    const float low = x[i], high = x[i + bit];
                    x[i] = low + high;
                    x[i + bit] = low - high;
                }
        UNROLL for (int bit = 1; bit < 4; bit *= 2) {
            const float sign = threadIdx.x & bit ? -1 : 1;
            UNROLL for (float& value : x.values) value = fmaf(value, sign, exchange(value, bit));
        }
    }
    // Returns the bits of this lane's largest size. The rotation has spread any NaN over all the values.
    DEVICE u32 peak() const {
        float size = 0;
        UNROLL for (float value : x.values) size = fmaxf(size, fabsf(value));
        return max(size_bits(size), size_bits(x[0]));
    }
    DEVICE void write_codes(u8* rows, int row, float peak) const {
        const Packed<u8, 32> codes = int8::encode_within(x, peak);
        UNROLL for (int run = 0; run < 4; ++run)
            store(rows + swizzled(row, channel(run)), Packed<u8>{codes.words[2 * run], codes.words[2 * run + 1]});
    }
};

// Rounds four numbers from 0 to 255 to bytes.
DEVICE u32 to_unsigned_codes(const Quad& x) {
#if __CUDA_ARCH__ >= 860  // The compiler makes this two instructions. Earlier cards would convert in exp2's slow unit.
    u32 codes = 0;
    UNROLL for (int i = 2; i >= 0; i -= 2)
        asm("{.reg .s32 low, high; cvt.rni.s32.f32 low, %1; cvt.rni.s32.f32 high, %2;"
            " cvt.pack.sat.u8.s32.b32 %0, high, low, %0;}" : "+r"(codes) : "f"(x[i]), "f"(x[i + 1]));
    return codes;
#else
    return to_bytes(x, [](float value) { return __float_as_uint(value + ROUNDER); }).words[0];
#endif
}

// This block's share of the work.
struct Item {
    int head, first, units, tiles;

    DEVICE explicit Item(Work work)
        : head(work.head(blockIdx.x)), first(work.first_unit(blockIdx.x) * UNIT_QUERIES), units(work.units(blockIdx.x)),
          tiles(ceil_div(work.tokens, KEYS)) {}
};

// A thread's share of its warp's 16 queries. Integer sums come as accumulators: sums[4n + 2 * row + e].
struct Rows {
    static constexpr float SUM_UNIT = 0x1p-31f;  // o is in these units: 2^-149 times the 2^118 in the weights.
    float o[HEAD_DIM / 2] = {}, row_sum[2] = {}, row_max[2] = {-1e30f, -1e30f};
    float query_scales[2], tile_weights[2], tile_offsets[2];

    DEVICE static int first_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

    // Quantises the warp's rows of the block's queries into shared memory. Rows past the end repeat the last one.
    DEVICE Rows(const T* queries, i64 stride, int count, u8* codes) {
        UNROLL for (int row = 0; row < 2; ++row) {
            Head head(queries + min(first_row() + 8 * row, count - 1) * stride);
            head.rotate();
            const float peak = __uint_as_float(lane_max(head.peak(), 4));
            head.write_codes(codes, first_row() + 8 * row, peak);
            query_scales[row] = peak * (SCORE_SCALE / int8::LARGEST);
        }
    }

    // Makes p, as the first operand of the next product, from the scores of a tile that has `keys` real keys.
    // BIASED sums started from the bits of ROUNDER, so they are already floats: that number plus the score.
    template <bool BIASED>
    DEVICE void softmax(const int (&scores)[KEYS / 2], float key_scale, int keys, u32 (&p)[KEYS / 32][4]) {
        constexpr float BIAS = BIASED ? ROUNDER : 0;
        const auto to_float = [](int sum) { return BIASED ? __uint_as_float(sum) : float(sum); };
        float tile_max[2];
        UNROLL for (int row = 0; row < 2; ++row) {
            const auto score = [&](int i) { return scores[i / 2 * 4 + 2 * row + i % 2]; };
            const float scale = query_scales[row] * key_scale;
            int highest[2] = {score(0), score(1)};
            UNROLL for (int i = 2; i < KEYS / 4; ++i) highest[i % 2] = max(highest[i % 2], score(i));
            float high = (to_float(max(highest[0], highest[1])) - BIAS) * scale;
            high = fmaxf(high, exchange(high, 1));
            tile_max[row] = high = fmaxf(high, exchange(high, 2));
            row_sum[row] = fmaf(scale, 0, row_sum[row]);  // A NaN would not survive being made a byte.
            // The shift is rounded down, so that no p can reach 256 however large the scores are.
            const float shift = __fmaf_rd(-BIAS, scale, __fadd_rd(LOG2_255, -__fmaf_ru(fabsf(high), 0x1p-23f, high)));
            UNROLL for (int i = 0; i < KEYS / 16; ++i) {
                Quad four;
                UNROLL for (int j = 0; j < 4; ++j)
                    four[j] = exp2_approx(fmaf(to_float(score(4 * i + j)), scale, shift));
                p[i / 2][i % 2 * 2 + row] = to_unsigned_codes(four);
            }
        }
        if (keys < KEYS)
            UNROLL for (int i = 0; i < KEYS / 16; ++i) {
                const int real = min(max(keys - 16 * i - 4 * quad_lane(), 0), 4);
                UNROLL for (int row = 0; row < 2; ++row) p[i / 2][i % 2 * 2 + row] &= (u64(1) << 8 * real) - 1;
            }
        // FP32 has range to spare, so row_max may lag, and rescaling is rare.
        if (__any_sync(0xffffffff, tile_max[0] > row_max[0] + 8 || tile_max[1] > row_max[1] + 8))
            UNROLL for (int row = 0; row < 2; ++row) {
                const float new_max = fmaxf(row_max[row], tile_max[row]), rescale = exp2_approx(row_max[row] - new_max);
                row_max[row] = new_max;
                row_sum[row] *= rescale;
                UNROLL for (int i = 0; i < HEAD_DIM / 4; ++i) o[i / 2 * 4 + 2 * row + i % 2] *= rescale;
            }
        UNROLL for (int row = 0; row < 2; ++row) {
            u32 total = 0;
            UNROLL for (int i = 0; i < KEYS / 16; ++i) total = __dp4a(p[i / 2][i % 2 * 2 + row], 0x01010101u, total);
            total = lane_sum(total, 4);
            const float weight = exp2_approx(tile_max[row] - row_max[row]);
            row_sum[row] = fmaf(total, weight, row_sum[row]);
            tile_weights[row] = weight * 0x1p118f;
            tile_offsets[row] = total * weight * (-128 * SUM_UNIT);
        }
    }

    // Adds the 16 sums of p times the values, for the thread's run of eight channels. A sum is unsigned and below 2^23,
    // so its bits are those of a float: itself times 2^-149. One product weights that, and takes the codes' 128 out.
    DEVICE void accumulate(int run, const int* sums, const float* value_scales) {
        const Fragment scales = load(value_scales + Head::channel(run));
        UNROLL for (int i = 0; i < 16; ++i) {
            const float sum = fmaf(__uint_as_float(sums[i]), tile_weights[i / 2 % 2], tile_offsets[i / 2 % 2]);
            o[16 * run + i] = fmaf(sum, scales[i / 4 * 2 + i % 2], o[16 * run + i]);
        }
    }

    DEVICE void write_out(T* out, Work work) const {
        const Item item(work);
        const i64 stride = work.heads * HEAD_DIM;
        out += item.first * stride + item.head * HEAD_DIM;
        UNROLL for (int row = 0; row < 2; ++row) {
            // A row's four lanes have the same sum, unless one of them has met a NaN.
            const float inverse = 1 / (SUM_UNIT * lane_sum(row_sum[row], 4) / 4);
            if (item.first + first_row() + 8 * row >= work.tokens) continue;
            UNROLL for (int run = 0; run < 4; ++run) {
                Fragment values;
                UNROLL for (int i = 0; i < 8; ++i) values[i] = o[16 * run + i / 2 * 4 + 2 * row + i % 2] * inverse;
                store(out + (first_row() + 8 * row) * stride + Head::channel(run), values);
            }
        }
    }
};
