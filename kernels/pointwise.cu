// out = FORMULA, an expression in FP32 of x, of y if there are two OPERANDS, and of the numbers a, b, c and d.
//
// x and y are of ELEMENT and out of RESULT, all of one shape, with any strides: 0 broadcasts. Each row has the same
// number of threads, which cross it in turns, side by side. So a thread finds its row once, and has all its loads in
// flight together. `pointwise_runs` takes 16 bytes of out a turn, from aligned rows of whole runs with a stride of 1,
// or of 0 for y. `pointwise_values` takes one value a turn, from any rows.
#include "primitives/activations.cuh"
#include "primitives/indexing.cuh"

constexpr int OUTER_AXES = 5;

struct Layout {
    i64 threads, width;
    int outer_axes;
    Divisor sizes[OUTER_AXES];  // From the inside: the threads of a row, then each outer axis but the last.
    i64 strides[1 + OUTER_AXES][3];  // From the inside, of out, x and y.
    float a, b, c, d;
};

DEVICE float formula(float x, float y, float a, float b, float c, float d) { return FORMULA; }

template <int N, int TURNS>
DEVICE void pointwise(RESULT* out, const ELEMENT* x, const ELEMENT* y, const Layout& layout) {
    i64 rest = item();
    const bool live = rest < layout.threads;
    const i64 first = N * (layout.outer_axes ? layout.sizes[0].take_remainder(rest) : rest);
    _Pragma("unroll 1") for (int axis = 1; axis <= layout.outer_axes; ++axis) {
        const i64 index = axis < layout.outer_axes ? layout.sizes[axis].take_remainder(rest) : rest;
        out += index * layout.strides[axis][0], x += index * layout.strides[axis][1];
        y += index * layout.strides[axis][2];
    }
    const auto column = [&](int turn) { return first + turn * N * layout.sizes[0].divisor; };
    const auto offset = [&](int turn, int operand) { return column(turn) * (N > 1 ? 1 : layout.strides[0][operand]); };
    const bool y_repeats = layout.strides[0][2] == 0;
    await_previous_kernel();
    if (!live) return;

    Packed<ELEMENT, N> xs[TURNS] = {}, ys[TURNS] = {};
    const float repeated = OPERANDS == 2 && y_repeats ? load_packed<1>(y).unpack()[0] : 0;
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        if (column(turn) < layout.width) xs[turn] = load_packed<N>(x + offset(turn, 1));
        if (column(turn) < layout.width && OPERANDS == 2 && !y_repeats) ys[turn] = load_packed<N>(y + offset(turn, 2));
    }
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        Values<N> values = xs[turn].unpack();
        const Values<N> others = ys[turn].unpack();
        UNROLL for (int i = 0; i < N; ++i)
            values[i] = formula(values[i], y_repeats ? repeated : others[i], layout.a, layout.b, layout.c, layout.d);
        if (column(turn) < layout.width) store_global(out + offset(turn, 0), Packed<RESULT, N>::of(values));
    }
}

extern "C" __global__ void pointwise_runs(RESULT* out, const ELEMENT* x, const ELEMENT* y,
                                          const __grid_constant__ Layout layout) {
    pointwise<16 / sizeof(RESULT), RUN_TURNS>(out, x, y, layout);
}

extern "C" __global__ void pointwise_values(RESULT* out, const ELEMENT* x, const ELEMENT* y,
                                            const __grid_constant__ Layout layout) {
    pointwise<1, 8>(out, x, y, layout);
}
