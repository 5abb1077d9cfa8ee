// What every main loop shares: the tile's shape, the order of tiles, and what becomes of the products.
//
// out[tokens, features] = scale * epilogue(x[tokens, depth] * weight[rows, depth]^T), from OPERAND to RESULT.
//
// A tile takes four slabs of 64 weight rows. Slabs 0 and 1 make one half of its output features, 2 and 3 the other.
// Products pass through the epilogue in fragments of 8 features of one token. An epilogue has:
//   GATED       true if a half's two slabs are gate and up, which `combine` joins in FP32; false if both are features
//   normalises  whether the half that holds this feature is a head to normalise; such halves come before all others
//   apply       normalises a fragment of such a head, given the head's sum of squares
//   weights_of  loads what `apply` needs for these features, which is the same for every token
//   fetch       loads what `apply` needs for this token, which is the same for every head, and can be loaded early
// The macro EPILOGUE picks one, and ENTRY names the kernel, so that a profile tells them apart.
// With a 32-bit RESULT the sums are written as they are, with no epilogue.
// Eight-bit operands with a 16-bit result are SCALED: each sum is first multiplied by its token's and its row's scale.
// `scale` keeps a result within FP16's range, and the next product undoes it. BF16 operands do without it.
#pragma once
#include "primitives/activations.cuh"
#include "primitives/operands.cuh"
#include "primitives/rope.cuh"
#include "primitives/shared.cuh"

static_assert(SLAB_ROWS == 64 && SLABS == 4, "the tile is as the contract says");
constexpr bool RAW_SUMS = sizeof(RESULT) == 4;
constexpr bool SCALED = sizeof(Operand) == 1 && !RAW_SUMS;
constexpr bool TAKES_SCALE = !RAW_SUMS && !IS_SAME<Operand, bf16>;
using Out = Choose<RAW_SUMS, bf16, RESULT>::Type;

struct Problem {
    union {
        Out* out;
        Sum* sums;
    };
    const float *token_scales, *row_scales;
    float scale;
    int tokens, features, depth;
    int band;  // The number of rows of tiles that are finished together, so that their part of x stays in L2.

    DEVICE void write(int token, int feature, const Packed<Out>& x) const {
        if (token < tokens && feature < features) store_global(out + u64(u32(token)) * u32(features) + feature, x);
    }
    DEVICE void write_sum(int token, int feature, Sum sum) const {
        if (token < tokens && feature < features) sums[i64(token) * features + feature] = sum;
    }
};

struct Plain {
    static constexpr bool GATED = false;
    DEVICE bool normalises(int feature) const { return false; }
    DEVICE Fragment weights_of(int feature) const { return {}; }
    DEVICE Fragment fetch(int token, int feature) const { return {}; }
    DEVICE Fragment apply(const Fragment& x, float squares, const Fragment&, const Fragment&) const { return x; }
};

// weight: [2 * features, depth], the gate's rows first.
struct SwiGlu : Plain {
    static constexpr bool GATED = true;
    DEVICE static float combine(float gate, float up) {
        if (!SCALED) return silu(gate) * up;
        // silu(g) = g/2 * (1 + tanh(g/2)) needs one special function instead of two. Its error is within 2^-11 of the
        // gate, which is far less than that of eight-bit operands.
        float tanh;
        asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(gate / 2));
        return fmaf(tanh, gate / 2, gate / 2) * up;
    }
};

// As qk_norm_rope.cu, for heads of 128 and neighbouring pairs. A head is one half of a tile, so warps never diverge.
struct QkNormRope {
    static constexpr bool GATED = false;
    static constexpr int HEAD_DIM = 128;
    const float *weights, *rope;
    int q_width, k_width;
    float eps;

    DEVICE bool normalises(int feature) const { return feature < q_width + k_width; }
    DEVICE Fragment weights_of(int feature) const {
        return load(weights + (feature >= q_width) * HEAD_DIM + feature % HEAD_DIM);
    }
    DEVICE Fragment fetch(int token, int feature) const {
        return load(rope + i64(token) * HEAD_DIM + feature % HEAD_DIM);
    }
    DEVICE Fragment apply(const Fragment& x, float squares, const Fragment& weight, const Fragment& fetched) const {
        return apply_rope(normalise_head(x, weight, squares / HEAD_DIM + eps), fetched);
    }
};

using Epilogue = EPILOGUE;
constexpr int HALF_FEATURES = Epilogue::GATED ? SLAB_ROWS : 2 * SLAB_ROWS;
constexpr int TILE_FEATURES = 2 * HALF_FEATURES;

DEVICE int slab_row(const Problem& problem, int tile_feature, int slab) {
    return tile_feature + slab / 2 * HALF_FEATURES + slab % 2 * (Epilogue::GATED ? problem.features : SLAB_ROWS);
}

// A token past the end is never written, so it can take the last token's scale.
DEVICE float token_scale(const Problem& problem, int token) {
    return SCALED ? problem.token_scales[min(token, problem.tokens - 1)] : 1;
}

// `slab` is 0 or 1 within a half. A gate must keep its true size for the activation.
DEVICE float row_scale(const Problem& problem, int row, int slab) {
    const float own = SCALED ? problem.row_scales[min(row, problem.features * (Epilogue::GATED ? 2 : 1) - 1)] : 1;
    return TAKES_SCALE && (slab || !Epilogue::GATED) ? own * problem.scale : own;
}

// `rows` rows of tiles of `height` tokens, numbered down each column of a band, then across it, then band by band.
struct Tiles {
    int height, rows, columns, band;

    DEVICE Tiles(const Problem& problem, int height, int rows)
        : height(height), rows(rows), columns(ceil_div(problem.features, TILE_FEATURES)), band(problem.band) {}
    DEVICE int count() const { return rows * columns; }
    // Returns the tile's first token and first feature.
    DEVICE int2 operator[](int index) const {
        const int first_row = index / (band * columns) * band, within = index % (band * columns);
        const int tall = min(band, rows - first_row);
        return {(first_row + within % tall) * height, within / tall * TILE_FEATURES};
    }
};
