// What every main loop shares: the tile's shape, the order of tiles, and what becomes of the products.
//
// out[tokens, features] = scale * epilogue(x[tokens, depth] * weight[rows, depth]^T), from OPERAND to RESULT.
//
// A tile takes four slabs of 64 weight rows. Slabs 0 and 1 make one half of its output features, 2 and 3 the other.
// The main loop rounds each half to 16 bits and stages it in shared memory, a row a token; `Staging::write_out` then
// passes it through the epilogue in fragments of 8 features. An epilogue has:
//   GATED    whether a half's two slabs are gate and up, joined in FP32 by `combine`, or features side by side
//   fetch    what a fragment needs from global memory, apart so that several loads can be in flight
//   apply    the finished fragment
// The macro EPILOGUE picks one, and ENTRY names the kernel, so that a profile tells them apart.
// A 32-bit result is the sums themselves, with no staging and no epilogue.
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
    int band;  // Rows of tiles that are finished together, so that their part of x stays in L2.

    DEVICE void write_sum(int token, int feature, Sum sum) const {
        if (token < tokens && feature < features) sums[i64(token) * features + feature] = sum;
    }
};

struct Plain {
    static constexpr bool GATED = false;
    struct Fetched {};
    DEVICE Fetched fetch(int token, int feature) const { return {}; }
    DEVICE Packed<Out> apply(Packed<Out> x, Fetched, int feature) const { return x; }
};

// weight: [2 * features, depth], the gate's rows first.
struct SwiGlu : Plain {
    static constexpr bool GATED = true;
    DEVICE static float combine(float gate, float up) {
        if (!SCALED) return silu(gate) * up;
        // One special function for two, within 2^-11 of the gate: far inside eight bits' own error.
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

    using Fetched = Fragment;
    DEVICE Fetched fetch(int token, int feature) const {
        return feature < q_width + k_width ? load(rope + i64(token) * HEAD_DIM + feature % HEAD_DIM) : Fragment{};
    }
    DEVICE Packed<Out> apply(Packed<Out> x, const Fetched& fetched, int feature) const {
        if (feature >= q_width + k_width) return x;
        const Fragment weight = load(weights + (feature >= q_width) * HEAD_DIM + feature % HEAD_DIM);
        return Packed<Out>::of(apply_rope(normalise_head(x.unpack(), weight, HEAD_DIM / 8, eps), fetched));
    }
};

using Epilogue = EPILOGUE;
constexpr int HALF_FEATURES = Epilogue::GATED ? SLAB_ROWS : 2 * SLAB_ROWS;
constexpr int TILE_FEATURES = 2 * HALF_FEATURES;

DEVICE int slab_row(const Problem& problem, int tile_feature, int slab) {
    return tile_feature + slab / 2 * HALF_FEATURES + slab % 2 * (Epilogue::GATED ? problem.features : SLAB_ROWS);
}

// Past the end, any scale will do.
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
    // The first token and the first feature.
    DEVICE int2 operator[](int index) const {
        const int first_row = index / (band * columns) * band, within = index % (band * columns);
        const int tall = min(band, rows - first_row);
        return {(first_row + within % tall) * height, within / tall * TILE_FEATURES};
    }
};

// One half of a tile in shared memory, which 128 threads write out in passes of PASS_ROWS tokens.
struct Staging : StagedRows<HALF_FEATURES / 8, Out> {
    static constexpr int LANES = HALF_FEATURES / 8, PASS_ROWS = 128 / LANES;

    // The tile's place in out: the token and feature of row 0, and how many rows are real.
    int token = 0, feature = 0, rows = 0;

    // Rows past the end repeat the last one: their lanes must stay for the epilogue's shuffles.
    DEVICE int my_row(int first) const { return first + threadIdx.x % 128 / LANES; }
    DEVICE int my_feature() const { return feature + threadIdx.x % LANES * 8; }

    DEVICE Epilogue::Fetched fetch(const Epilogue& epilogue, int first) const {
        return epilogue.fetch(token + min(my_row(first), rows - 1), my_feature());
    }
    // The pass that starts at row `first`.
    DEVICE void write_pass(const Problem& problem, const Epilogue& epilogue, int first,
                           const Epilogue::Fetched& fetched) const {
        const auto staged = load_packed(at(min(my_row(first), rows - 1), threadIdx.x % LANES));
        const auto finished = epilogue.apply(staged, fetched, my_feature());
        if (my_row(first) < rows && my_feature() < problem.features)
            store(problem.out + i64(token + my_row(first)) * problem.features + my_feature(), finished);
    }
    // Every pass from row `first` on, with the fetches of AT_ONCE passes in flight.
    template <int AT_ONCE>
    DEVICE void write_out(const Problem& problem, const Epilogue& epilogue, int first) const {
        for (; first < rows; first += AT_ONCE * PASS_ROWS) {
            Epilogue::Fetched fetched[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; ++i) fetched[i] = fetch(epilogue, first + i * PASS_ROWS);
            UNROLL for (int i = 0; i < AT_ONCE; ++i) write_pass(problem, epilogue, first + i * PASS_ROWS, fetched[i]);
        }
    }
};
