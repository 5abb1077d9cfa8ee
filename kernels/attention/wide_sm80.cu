// The VAE's attention with mma.sync, from SM80 on: see wide.cuh.
//
// Each of eight warps keeps half of the channels of 16 queries in registers. So it finds half of each score, and gets
// the other half from its partner. Both then take the same softmax. A run's values load while its keys are multiplied,
// and the next keys load while its values are.
//
// Shared memory, 81 KiB: KEYS keys 32.5, their values 32.5, and the halves of the scores 16.
#include "attention/wide.cuh"
#include "primitives/mma.cuh"

// Each row is followed by 16 spare bytes, so that eight rows fall into different banks.
constexpr int ROW_BYTES = DIM * sizeof(Operand) + 16, RUN_BYTES = KEYS * ROW_BYTES;
static_assert(THREADS == 256 && 2 * RUN_BYTES + THREADS * KEYS / 2 * sizeof(float) == SHARED_BYTES, "the layout");

DEVICE u32 place(int row, int channel) { return row * ROW_BYTES + channel * sizeof(Operand); }

// Tokens past the end repeat the last one. The softmax leaves them out.
DEVICE void start_loading(u32 to, const Operand* from, int stride, int first, int tokens) {
    const int channel = thread() % (DIM / 8) * 8;
    NO_UNROLL for (int row = thread() / (DIM / 8); row < KEYS; row += THREADS / (DIM / 8))
        copy_async(to + place(row, channel), from + i64(min(first + row, tokens - 1)) * stride + channel);
    commit_copies();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
wide_attention(const Operand* q, i64 q_stride, const Operand* k, int k_stride, const Operand* v, int v_stride,
               Operand* out, int tokens) {
    const u32 keys = shared_address(shared_memory), values = keys + RUN_BYTES;
    auto halves = reinterpret_cast<Packed<f32, 4>(*)[THREADS]>(shared_memory + 2 * RUN_BYTES);
    const int side = threadIdx.x / (THREADS / 2), lane = threadIdx.x % 32;
    const u32 my_keys = keys + place(lane / 16 * 8 + lane % 8, side * HALF + lane / 8 % 2 * 8);
    const u32 my_values = values + place(lane % 16, side * HALF + lane / 16 * 8);
    await_previous_kernel();

    start_loading(keys, k, k_stride, 0, tokens);
    u32 queries[HALF / 16][4];
    load_queries(queries, q + side * HALF, q_stride, tokens);
    float o[HALF / 2] = {};
    Softmax softmax;
    softmax.reset();
    const auto quad = [](float* sums, int index) -> float(&)[4] { return reinterpret_cast<float(*)[4]>(sums)[index]; };

    for (int key = 0; key < tokens; key += KEYS) {
        await_copies<0>();
        __syncthreads();  // The keys are there, and the last run's values and halves have been read.
        start_loading(values, v, v_stride, key, tokens);
        float scores[KEYS / 2] = {};
        UNROLL for (int i = 0; i < HALF / 16; ++i)
            UNROLL for (int n = 0; n < KEYS / 16; ++n) {
                u32 b[4];
                load_matrices(b, my_keys + place(16 * n, 16 * i));
                mma<Operand>(quad(scores, 2 * n), queries[i], b[0], b[1]);
                mma<Operand>(quad(scores, 2 * n + 1), queries[i], b[2], b[3]);
            }
        UNROLL for (int i = 0; i < KEYS / 2; i += 4)
            halves[i / 4][threadIdx.x] = Packed<f32, 4>::of({scores[i], scores[i + 1], scores[i + 2], scores[i + 3]});

        await_copies<0>();
        __syncthreads();  // The values and the halves are there, and the keys have been read.
        if (key + KEYS < tokens) start_loading(keys, k, k_stride, key + KEYS, tokens);
        UNROLL for (int i = 0; i < KEYS / 2; i += 4) {
            const Quad partners = Packed<f32, 4>(halves[i / 4][threadIdx.x ^ THREADS / 2]).unpack();
            UNROLL for (int j = 0; j < 4; ++j) scores[i + j] += partners[j];
        }
        u32 p[KEYS / 16][4];
        float rescale[2];
        if (softmax.add_run<KEYS>(scores, tokens - key, LOG2_SCALE, p[0], rescale)) scale_rows(o, rescale);
        UNROLL for (int i = 0; i < KEYS / 16; ++i)
            UNROLL for (int n = 0; n < HALF / 16; ++n) {
                u32 b[4];
                load_transposed(b, my_values + place(16 * i, 16 * n));
                mma<Operand>(quad(o, 2 * n), p[i], b[0], b[1]);
                mma<Operand>(quad(o, 2 * n + 1), p[i], b[2], b[3]);
            }
    }
    scale_rows(o, {softmax.inverse_sum(0), softmax.inverse_sum(1)});
    write_half(o, out + side * HALF, tokens);
}
