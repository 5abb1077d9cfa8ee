// Between a dense, aligned tensor of ELEMENT and NVFP4: x = E2M1 code * (E4M3 scale of 16 values * tensor scale).
// Even values lie in the high nibbles. A thread takes TURNS runs; those past the end read the last one.
#include "quant/codes.cuh"

constexpr int TURNS = 4;

extern "C" __global__ void quantize(const ELEMENT* x, const float* tensor_scale, u32* codes, u8* scales, i64 values) {
    await_previous_kernel();
    Packed<ELEMENT> runs[TURNS];
    UNROLL for (int turn = 0; turn < TURNS; ++turn)
        runs[turn] = load_packed(x + min(8 * item<TURNS>(turn), values - 8));
    const float outer = *tensor_scale;
    const Units outer_units(outer);
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        const Fragment run = runs[turn].unpack();
        const float peak = __uint_as_float(lane_max(peak_bits(run), 2));
        const u32 code = fp8::encode_one(outer_units.of(peak / e2m1::LARGEST));
        const Units units(fp8::decode_one(code) * outer);
        const auto bytes = encode_all<e2m1>(run, [&](float value) { return units.of(value); });
        const u32 nibbles = __byte_perm(bytes.words[0], bytes.words[1], 0x6420) * 16 +
                            __byte_perm(bytes.words[0], bytes.words[1], 0x7531);
        const i64 index = item<TURNS>(turn);
        if (8 * index >= values) continue;
        codes[index] = units.scale == 0 ? 0 : nibbles;
        if (index % 2 == 0) scales[index / 2] = code;
    }
}

extern "C" __global__ void dequantize(const u8* codes, const u8* scales, const float* tensor_scale, ELEMENT* x,
                                      i64 values) {
    constexpr int N = 16 / sizeof(ELEMENT);
    using Nibbles = Choose<N == 8, u32, u16>::Type;
    await_previous_kernel();
    u32 nibbles[TURNS], scale_codes[TURNS];
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        const u64 at = min(N * item<TURNS>(turn), values - N);
        nibbles[turn] = *reinterpret_cast<const Nibbles*>(codes + at / 2), scale_codes[turn] = scales[at / 16];
    }
    const float outer = *tensor_scale;
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        const float scale = fp8::decode_one(scale_codes[turn]) * outer;
        Values<N> run = join_quads<N>(
            [&](int i) { return e2m1::decode(__byte_perm(nibbles[turn] >> 4, nibbles[turn], i ? 0x7362 : 0x5140)); });
        UNROLL for (float& value : run.values) value *= scale;
        if (N * item<TURNS>(turn) < values) store(x + N * item<TURNS>(turn), pack_finite<ELEMENT>(run));
    }
}
