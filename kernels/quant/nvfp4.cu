// Converts a dense, aligned tensor of ELEMENT to NVFP4 and back.
// x = E2M1 code * (E4M3 scale of 16 values * tensor scale).
// Even values lie in the high nibbles. A thread takes ITERATIONS runs; those past the end read the last one.
#include "quant/codes.cuh"

static_assert(THREADS == 128, "each thread inverts one of the 128 scale codes");

// A thread takes whole blocks, so that a scale is worked out once. Each of the 128 threads inverts one
// scale code for the others to use. Code 127 is NaN, which no block has, so that entry holds the tensor's own scale.
extern "C" __global__ void quantize(const ELEMENT* x, const float* tensor_scale, u8* codes, u8* scales, i64 values) {
    constexpr int BLOCKS = ITERATIONS / 2;
    __shared__ Units code_units[128];
    await_previous_kernel();
    Packed<ELEMENT, 16> blocks[BLOCKS];
    UNROLL for (int it = 0; it < BLOCKS; ++it)
        blocks[it] = load_packed<16>(x + min(16 * item<BLOCKS>(it), values - 16));
    const i64 first = 16 * item<BLOCKS>();
    if (sizeof(ELEMENT) == 2) prefetch_ahead<1 << 22>(x + first, 16 * BLOCKS * blockDim.x, values - first);
    const float outer = *tensor_scale;
    code_units[threadIdx.x] = Units(threadIdx.x == 127 ? outer : fp8::decode_one(threadIdx.x) * outer);
    __syncthreads();
    const Units outer_units = code_units[127];
    UNROLL for (int it = 0; it < BLOCKS; ++it) {
        Values<16> block = blocks[it].unpack();
        const u32 code = fp8::encode_one(outer_units.of(__uint_as_float(peak_bits(blocks[it])) / e2m1::LARGEST));
        const Units units = code_units[code & 127];
        if (units.boost != 1)
            UNROLL for (float& value : block.values) value = __fmul_rn(value, units.boost);
        const auto bytes = encode_all<e2m1>(block, [&](float value) { return units.of_boosted(value); });
        const auto nibbles = [&](int i) -> u32 {
            const u32 a = bytes.words[i], b = bytes.words[i + 1];
            return units.scale == 0 ? 0 : __byte_perm(a, b, 0x6420) * 16 + __byte_perm(a, b, 0x7531);
        };
        const i64 index = item<BLOCKS>(it);
        const Packed<u8> packed = {nibbles(0), nibbles(2)};
        if (16 * index < values) store(codes + 8 * index, packed), scales[index] = code;
    }
}

extern "C" __global__ void dequantize(const u8* codes, const u8* scales, const float* tensor_scale, ELEMENT* x,
                                      i64 values) {
    constexpr int N = 16 / sizeof(ELEMENT);
    using Nibbles = Choose<N == 8, u32, u16>::Type;
    await_previous_kernel();
    u32 nibbles[ITERATIONS], scale_codes[ITERATIONS];
    UNROLL for (int it = 0; it < ITERATIONS; ++it) {
        const u64 at = min(N * item<ITERATIONS>(it), values - N);
        nibbles[it] = *reinterpret_cast<const Nibbles*>(codes + at / 2), scale_codes[it] = scales[at / 16];
    }
    const float outer = *tensor_scale;
    UNROLL for (int it = 0; it < ITERATIONS; ++it) {
        const float scale = fp8::decode_one(scale_codes[it]) * outer;
        Values<N> run = join_quads<N>(
            [&](int i) { return e2m1::decode(__byte_perm(nibbles[it] >> 4, nibbles[it], i ? 0x7362 : 0x5140)); });
        UNROLL for (float& value : run.values) value *= scale;
        if (N * item<ITERATIONS>(it) < values) store(x + N * item<ITERATIONS>(it), pack_finite<ELEMENT>(run));
    }
}
