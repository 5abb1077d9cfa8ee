// How Hopper's persistent blocks share the items, so that all of them end together. A worker is a cluster of blocks.
//
// Each worker takes one item of every whole wave. The keys of the other items are laid end to end, and cut into a share
// for each worker. A worker goes through its share backwards: first it begins the item that the next worker finishes,
// and last it finishes the one that the worker before it began. So a row's keys are still summed in their order.
//
// A worker waits for the handover of the one before it. That relies on two things that CUDA does not promise:
// - Blocks start in the order of their index, or all at once. A block waits only for a lower one, which has begun.
//   On a card that does otherwise, the wait ends in a trap after MAX_POLLS, so the launch fails and does not hang.
// - The handovers' memory is not zeroed, so no `mark` may hold READY when a launch begins. Each reader clears its mark,
//   and other data equals that random value with a chance of 2^-64.
#pragma once
#include "attention/work.cuh"
#include "primitives/sm90.cuh"

// A warp's unfinished rows, on their way to the same warp of the next worker.
struct Handover {
    static constexpr u64 READY = 0x9d3c61f4a7e85b02;
    // A poll is a read from L2, so these take several seconds. No proper wait is longer than one launch.
    static constexpr u32 MAX_POLLS = 1 << 25;
    Packed<f32, 4> sums[HEAD_DIM / 8][32], statistics[32];
    u64 mark;

    DEVICE void give(const float (&o)[HEAD_DIM / 2], const float (&row_sum)[2], const float (&row_max)[2]) {
        const int lane = thread() % 32;
        UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 4)
            sums[i / 4][lane] = Packed<f32, 4>::of({o[i], o[i + 1], o[i + 2], o[i + 3]});
        statistics[lane] = Packed<f32, 4>::of({row_sum[0], row_sum[1], row_max[0], row_max[1]});
        __syncwarp();  // Every lane has written.
        if (lane == 0) asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(&mark), "l"(READY) : "memory");
    }
    DEVICE void take(float (&o)[HEAD_DIM / 2], float (&row_sum)[2], float (&row_max)[2]) {
        const int lane = thread() % 32;
        u32 polls = 0;
        asm volatile("{ .reg .b64 seen;\n .reg .pred early;\n AGAIN: ld.acquire.gpu.global.b64 seen, [%1];\n"
                     "add.u32 %0, %0, 1;\n setp.ne.b64 early, seen, %2;\n setp.lt.and.u32 early, %0, %3, early;\n"
                     "@early bra AGAIN; }" : "+r"(polls) : "l"(&mark), "l"(READY), "n"(MAX_POLLS) : "memory");
        // The vote shows the compiler that the warp stays together. Otherwise it gives up the uniform registers.
        if (__any_sync(0xffffffff, polls == MAX_POLLS)) __trap();
        __syncwarp();  // Every lane has seen the mark.
        if (lane == 0) mark = 0;
        UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 4) {
            const Quad four = Packed<f32, 4>(sums[i / 4][lane]).unpack();
            UNROLL for (int j = 0; j < 4; ++j) o[i + j] = four[j];
        }
        const Quad four = Packed<f32, 4>(statistics[lane]).unpack();
        row_sum[0] = four[0], row_sum[1] = four[1], row_max[0] = four[2], row_max[1] = four[3];
    }
};
static_assert(sizeof(Handover) * HANDOVER_WARPS == HANDOVER_BYTES, "the launcher allocates the handovers");

// The keys of an item that one worker takes.
struct Piece {
    int item, first_key, end_key;

    DEVICE int keys() const { return end_key - first_key; }
};

struct Cut {
    int item, key;
};

struct Schedule {
    Handover* handovers;  // Its shape is [blocks, HANDOVER_WARPS].
    int whole_waves;
    Cut cuts[MAX_WORKERS + 1];  // A worker's share reaches from its own cut to the next.

    DEVICE int last_item() const { return cuts[cluster_index() + 1].item - !cuts[cluster_index() + 1].key; }
    DEVICE int pieces() const { return whole_waves + last_item() + 1 - cuts[cluster_index()].item; }
    DEVICE Piece piece(int number, int tokens) const {
        if (number < whole_waves) return {number * cluster_count() + cluster_index(), 0, tokens};
        const Cut from = cuts[cluster_index()], to = cuts[cluster_index() + 1];
        const int item = last_item() - (number - whole_waves);
        return {item, item == from.item ? from.key : 0, item == to.item ? to.key : tokens};
    }
    DEVICE Handover& to_next(int warp) const { return handovers[blockIdx.x * HANDOVER_WARPS + warp]; }
    DEVICE Handover& from_previous(int warp) const { return handovers[(blockIdx.x - CLUSTER) * HANDOVER_WARPS + warp]; }
};

// Three warpgroups use the tensor cores in turn, so that each one's softmax runs under the other two's products.
// They use the named barriers 1 to 3.
struct Turns {
    int index;

    DEVICE void take() const { named_wait(1 + index, 2 * WARPGROUP); }
    DEVICE void pass() const { named_arrive(index == 2 ? 1 : 2 + index, 2 * WARPGROUP); }
    DEVICE void begin() const {
        if (index == 2) pass();
    }
    DEVICE void end() const {
        if (index == 0) take();
    }
};
