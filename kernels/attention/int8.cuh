// Attention in eight bits, for unmasked heads of 128: what its kernels share.
//
// q and k are multiplied by the same fixed signs and Hadamard matrix, which spreads outliers and leaves the scores as
// they are. Each query has its own scale. Keys and values are cut into tiles of KEYS tokens. A tile has four scales for
// its keys, and key j uses scale (j % 16) / 4. Each channel of the values is rounded to 255 steps from its lowest value
// to its highest, and that is undone once, at the end.
// p, the softmax's numerator, is an unsigned byte relative to the row's largest score in the same tile, so large scores
// in other tiles cost it no precision. The integer sums of a tile are exact, and are added up in FP32.
//
// A warp has 16 queries. Lane l has rows l / 4 and l / 4 + 8 of them, and a quarter of the keys or channels. Tiles are
// laid out so that this quarter is made of contiguous runs, and no value has to move between lanes.
#pragma once
#include "attention/work.cuh"
#include "primitives/mma.cuh"
#include "quant/codes.cuh"

using T = ELEMENT;

constexpr int UNIT_THREADS = UNIT_QUERIES / 16 * 32;
constexpr float LOG2_255 = 7.994353436858858f;
// The Hadamard matrix is not normalised, so it multiplies a score by HEAD_DIM.
constexpr float SCORE_SCALE = LOG2_E / 11.313708498984761f / HEAD_DIM;

// Rows of 128 codes, with the 128-byte swizzle that both ldmatrix and wgmma read without bank conflicts.
DEVICE u32 swizzled(u32 row, u32 column) { return row * 128 + (column ^ row % 8 * 16); }

// A tile has the same layout in global and in shared memory. Below, c is from 0 to 3, and e is 0 or 1.
struct alignas(1024) Tile {
    u8 keys[KEYS * HEAD_DIM];  // Of each 16 keys, key 4c + 2n + e is in row 8n + 2c + e.
    u8 values[HEAD_DIM * KEYS];  // Transposed. Of each 32 channels, channel 8c + 2n + e is in row 8n + 2c + e.
};
static_assert(KEYS == 128 && sizeof(Tile) == TILE_BYTES, "the launcher allocates the tiles");

struct Quantized {
    Tile* tiles;  // Its shape is [heads, tiles of a head].
    float* key_scales;  // Each tile has four, and its key j uses number (j % 16) / 4.
    float *lowest, *steps;  // Each is [heads, HEAD_DIM].
};

DEVICE int quad_lane() { return threadIdx.x % 4; }

// A head is spread over four lanes, each with four runs of eight channels. Returns the first channel of a run.
DEVICE int first_channel(int run) { return 32 * run + 8 * quad_lane(); }

// One head of two tokens, rotated. The whole warp makes them together.
struct Heads {
    Values<32> x[2];

    // The tensor cores mix the channels that differ in bits 0, 1, 3 and 4. The other bits stay within a thread.
    DEVICE Heads(const T* first, const T* second) {
        constexpr u32 SIGN_WORDS[] = {SIGNS_0, SIGNS_1, SIGNS_2, SIGNS_3};
        const int column = threadIdx.x % 32 / 4;
        const float one = __popc(column / 2 & quad_lane()) % 2 ? -1 : 1;
        const u32 entries = T::pack(one, column % 2 ? -one : one);
        UNROLL for (int run = 0; run < 4; ++run) {
            const int channel = first_channel(run);
            const Packed<T> given[2] = {load_packed(first + channel), load_packed(second + channel)};
            const u32 signs = SIGN_WORDS[run] >> 8 * quad_lane();
            UNROLL for (int half = 0; half < 2; ++half) {
                u32 a[4];
                UNROLL for (int i = 0, word = 2 * half; i < 4; word += i++ % 2)
                    a[i] = given[i % 2].words[word] ^ (signs >> 2 * word & 3) * 0x40008000 & 0x80008000;
                UNROLL for (int n = 0; n < 2; ++n) {
                    float mixed[4] = {};
                    mma<T>(mixed, a, entries, n ? entries ^ 0x80008000 : entries);
                    UNROLL for (int i = 0; i < 4; ++i) x[i / 2][8 * run + 4 * half + 2 * n + i % 2] = mixed[i];
                }
            }
        }
        UNROLL for (int bit = 4; bit < 32; bit *= 2)
            UNROLL for (auto& head : x)
                UNROLL for (int i = 0; i < 32; ++i)
                    if (!(i & bit)) {
                        const float low = head[i], high = head[i + bit];
                        head[i] = low + high;
                        head[i + bit] = low - high;
                    }
    }
    // Returns the bits of this lane's largest absolute value. The rotation spreads a NaN, so one value shows it.
    DEVICE u32 peak(int token) const {
        float size = 0;
        UNROLL for (float value : x[token].values) size = fmaxf(size, fabsf(value));
        return max(size_bits(size), size_bits(x[token][0]));
    }
    DEVICE void write_codes(int token, u8* rows, int row, float peak) const {
        const Packed<u8, 32> codes = int8::encode_scaled(x[token], fminf(int8::LARGEST / peak, LARGEST_FINITE<float>));
        UNROLL for (int run = 0; run < 4; ++run)
            store(rows + swizzled(row, first_channel(run)), Packed<u8>{codes.words[2 * run], codes.words[2 * run + 1]});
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

// An item's head, first query, units and key tiles. Units that lie wholly past the last query are not counted.
struct Item {
    int head, first, units, tiles;

    DEVICE Item(Work work, int index)
        : head(work.head(index)), first(work.first_unit(index) * UNIT_QUERIES),
          units(min(work.units(index), ceil_div(work.tokens - first, UNIT_QUERIES))),
          tiles(ceil_div(work.tokens, KEYS)) {}
};

// A thread's share of its warp's 16 queries. Integer sums come as accumulators: sums[4n + 2 * row + e].
struct Rows {
    static constexpr float SUM_UNIT = 0x1p-31f;  // o is in these units: 2^-149 times the 2^118 in the weights.
    float o[HEAD_DIM / 2] = {}, row_sum[2] = {}, row_max[2] = {-1e30f, -1e30f};
    float query_scales[2], tile_weights[2];

    DEVICE static int first_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

    // Quantises the warp's rows of the block's queries into shared memory. Rows past the end repeat the last one.
    DEVICE Rows(const T* queries, i64 stride, int count, u8* codes) {
        const auto query = [&](int row) { return queries + min(first_row() + 8 * row, count - 1) * stride; };
        const Heads heads(query(0), query(1));
        UNROLL for (int row = 0; row < 2; ++row) {
            const float peak = __uint_as_float(lane_max(heads.peak(row), 4));
            heads.write_codes(row, codes, first_row() + 8 * row, peak);
            query_scales[row] = peak * (SCORE_SCALE / int8::LARGEST);
        }
    }

    // Makes p, as the first operand of the next product, from the scores of a tile that has `keys` real keys.
    // With BIASED, the integer sums started from the bits of ROUNDER, so read as floats they are ROUNDER + score.
    template <bool BIASED, int WIDTH>
    DEVICE void softmax(const int (&scores)[WIDTH / 2], float key_scale, int keys, u32 (&p)[WIDTH / 32][4]) {
        constexpr float BIAS = BIASED ? ROUNDER : 0;
        const auto to_float = [](int sum) { return BIASED ? __int_as_float(sum) : float(sum); };
        float tile_max[2];
        UNROLL for (int row = 0; row < 2; ++row) {
            const auto score = [&](int i) { return scores[i / 2 * 4 + 2 * row + i % 2]; };
            const float scale = query_scales[row] * key_scale;
            int highest[2] = {score(0), score(1)};
            UNROLL for (int i = 2; i < WIDTH / 4; ++i) highest[i % 2] = max(highest[i % 2], score(i));
            float high = (to_float(max(highest[0], highest[1])) - BIAS) * scale;
            high = fmaxf(high, exchange(high, 1));
            tile_max[row] = high = fmaxf(high, exchange(high, 2));
            row_sum[row] = fmaf(scale, 0, row_sum[row]);  // This carries a NaN on, which a byte of p could not.
            // The shift is rounded down, so that no p can reach 256 however large the scores are.
            const float shift = __fmaf_rd(-BIAS, scale, __fadd_rd(LOG2_255, -__fmaf_ru(fabsf(high), 0x1p-23f, high)));
            UNROLL for (int i = 0; i < WIDTH / 16; ++i) {
                Quad four;
                UNROLL for (int j = 0; j < 4; ++j)
                    four[j] = exp2_approx(fmaf(to_float(score(4 * i + j)), scale, shift));
                p[i / 2][i % 2 * 2 + row] = to_unsigned_codes(four);
            }
        }
        if (keys < WIDTH)
            UNROLL for (int i = 0; i < WIDTH / 16; ++i) {
                const int real = min(max(keys - 16 * i - 4 * quad_lane(), 0), 4);
                UNROLL for (int row = 0; row < 2; ++row) p[i / 2][i % 2 * 2 + row] &= (u64(1) << 8 * real) - 1;
            }
        if (__any_sync(0xffffffff, tile_max[0] > row_max[0] + MAX_LAG || tile_max[1] > row_max[1] + MAX_LAG))
            UNROLL for (int row = 0; row < 2; ++row) {
                const float new_max = fmaxf(row_max[row], tile_max[row]), rescale = exp2_approx(row_max[row] - new_max);
                row_max[row] = new_max;
                row_sum[row] *= rescale;
                UNROLL for (int i = 0; i < HEAD_DIM / 4; ++i) o[i / 2 * 4 + 2 * row + i % 2] *= rescale;
            }
        UNROLL for (int row = 0; row < 2; ++row) {
            u32 total = 0;
            UNROLL for (int i = 0; i < WIDTH / 16; ++i) total = __dp4a(p[i / 2][i % 2 * 2 + row], 0x01010101u, total);
            const float weight = exp2_approx(tile_max[row] - row_max[row]);
            row_sum[row] = fmaf(total, weight, row_sum[row]);
            tile_weights[row] = weight * 0x1p118f;
        }
    }

    // Adds sums of p times the values. A sum is below 2^23, so its bits, read as a float, equal sum * 2^-149.
    template <int COUNT>
    DEVICE void accumulate(int first, const int (&sums)[COUNT]) {
        UNROLL for (int i = 0; i < COUNT; ++i)
            o[first + i] = fmaf(__int_as_float(sums[i]), tile_weights[i / 2 % 2], o[first + i]);
    }

    DEVICE void write_out(T* out, const Quantized& quantized, Work work, int index) const {
        const Item item(work, index);
        const i64 stride = work.heads * HEAD_DIM;
        out += (item.first + first_row()) * stride;
        float inverses[2];
        UNROLL for (int row = 0; row < 2; ++row) inverses[row] = 1 / (SUM_UNIT * lane_sum(row_sum[row], 4));
        Fragment lowest[4], steps[4];
        const auto channel = [&](int run) { return item.head * HEAD_DIM + first_channel(run); };
        UNROLL for (int run = 0; run < 4; ++run)
            lowest[run] = load(quantized.lowest + channel(run)), steps[run] = load(quantized.steps + channel(run));
        UNROLL for (int row = 0; row < 2; ++row)
            UNROLL for (int run = 0; run < 4; ++run) {
                Fragment values;
                UNROLL for (int i = 0; i < 8; ++i) {
                    const float code = o[16 * run + i / 2 * 4 + 2 * row + i % 2] * inverses[row];
                    values[i] = fmaf(code, steps[run][i], lowest[run][i]);
                }
                if (item.first + first_row() + 8 * row < work.tokens)
                    store(out + 8 * row * stride + channel(run), values);
            }
    }
};
