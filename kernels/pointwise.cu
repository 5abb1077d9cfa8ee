// out = FORMULA, an expression in FP32 of x, of y if there are two OPERANDS, and of the numbers a, b, c and d.
//
// x and y are of ELEMENT, and out is of RESULT. All have one shape and any strides, where a stride of 0 broadcasts.
// Each row has the same number of threads, and neighbouring threads take neighbouring values.
// In `pointwise_runs`, a thread writes RUN_ITERATIONS runs of 16 bytes. Rows must be aligned and made of whole runs,
// with a stride of 1; y's may also be 0. In `pointwise_values`, a thread writes VALUE_ITERATIONS values of any rows.
#include "primitives/activations.cuh"
#include "primitives/indexing.cuh"

struct Layout {
    i64 threads, width;
    int outer_axes;
    Divisor sizes[OUTER_AXES];  // Innermost first: the threads of a row, then each outer axis but the last.
    i64 strides[1 + OUTER_AXES][3];  // For each axis, innermost first: the strides of out, x and y.
    float numbers[4];
};

// For 16-bit results, the maths library's expm1f and erff are too slow to keep up with memory. These approximations
// take their place, with an error far below the result's own rounding.
DEVICE float expm1_of(float x) {
    return sizeof(RESULT) == 4 ? expm1f(x) : fabsf(x) < 0x1p-7f ? x + x * x / 2 : exp2_approx(x * LOG2_E) - 1;
}

DEVICE float gelu_erf(float x) {
    if (sizeof(RESULT) == 4) return x * fmaf(erff(x * 0.70710678f), 0.5f, 0.5f);
    // Abramowitz and Stegun, 26.2.17.
    const float t = inverse_approx(1 + 0.2316419f * fabsf(x));
    const float series =
        0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f)));
    const float tail = t * series * exp2_approx(x * x * -0.72134752f);
    return x * (x < 0 ? tail : 1 - tail);
}

DEVICE float formula(float x, float y, float a, float b, float c, float d) { return FORMULA; }

template <int N, int ITERATIONS>
DEVICE void pointwise(RESULT* out, const ELEMENT* x, const ELEMENT* y, const Layout& layout) {
    i64 rest = item();
    const bool live = rest < layout.threads;
    const i64 first = N * (layout.outer_axes ? layout.sizes[0].take_remainder(rest) : rest);
    NO_UNROLL for (int axis = 1; axis <= layout.outer_axes; ++axis) {
        const i64 index = axis < layout.outer_axes ? layout.sizes[axis].take_remainder(rest) : rest;
        out += index * layout.strides[axis][0], x += index * layout.strides[axis][1];
        y += index * layout.strides[axis][2];
    }
    const auto column = [&](int it) { return first + it * N * layout.sizes[0].divisor; };
    const auto offset = [&](int it, int operand) { return column(it) * (N > 1 ? 1 : layout.strides[0][operand]); };
    const float* numbers = layout.numbers;
    const bool y_repeats = layout.strides[0][2] == 0;
    await_previous_kernel();
    if (!live) return;

    Packed<ELEMENT, N> xs[ITERATIONS] = {}, ys[ITERATIONS] = {};
    if (OPERANDS == 2 && y_repeats) {
        const u32 word = load_packed<1>(y).words[0] * (sizeof(ELEMENT) == 2 ? 0x10001 : 1);
        UNROLL for (auto& run : ys) UNROLL for (auto& each : run.words) each = word;
    }
    UNROLL for (int it = 0; it < ITERATIONS; ++it) {
        if (column(it) < layout.width) xs[it] = load_packed<N>(x + offset(it, 1));
        if (column(it) < layout.width && OPERANDS == 2 && !y_repeats) ys[it] = load_packed<N>(y + offset(it, 2));
    }
    // Prefetching makes conversions and broadcasts slower, so they do without it.
    if (N > 1 && sizeof(ELEMENT) == sizeof(RESULT) && !layout.outer_axes && threadIdx.x == 0)
        NO_UNROLL for (int it = 0; it < ITERATIONS; ++it)
            prefetch_ahead<1 << 20>(x + column(it), N * blockDim.x, layout.width - column(it));
    UNROLL for (int it = 0; it < ITERATIONS; ++it) {
        Values<N> values = xs[it].unpack();
        const Values<N> others = ys[it].unpack();
        UNROLL for (int i = 0; i < N; ++i)
            values[i] = formula(values[i], others[i], numbers[0], numbers[1], numbers[2], numbers[3]);
        if (column(it) < layout.width) store_global(out + offset(it, 0), Packed<RESULT, N>::of(values));
    }
}

extern "C" __global__ void pointwise_runs(RESULT* out, const ELEMENT* x, const ELEMENT* y,
                                          const GRID_CONSTANT Layout layout) {
    pointwise<16 / sizeof(RESULT), RUN_ITERATIONS>(out, x, y, layout);
}

extern "C" __global__ void pointwise_values(RESULT* out, const ELEMENT* x, const ELEMENT* y,
                                            const GRID_CONSTANT Layout layout) {
    pointwise<1, VALUE_ITERATIONS>(out, x, y, layout);
}
