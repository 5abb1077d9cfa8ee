// Hopper's clusters, transaction barriers and tensor copies (TMA), and the ring of buffers built from them.
// The macro CLUSTER is the number of blocks that share their loads.
#pragma once
#include "primitives/operands.cuh"
#include "primitives/shared.cuh"

static_assert(BOX_ROW_BYTES == 128, "a row of a tensor map's box is one period of the swizzle");
constexpr int WARPGROUP = 128;
constexpr int BOX_COLUMNS = BOX_ROW_BYTES / sizeof(Operand);

struct alignas(64) TensorMap {
    unsigned char opaque[128];
};

DEVICE int cluster_rank() { return blockIdx.x % CLUSTER; }
DEVICE int cluster_index() { return blockIdx.x / CLUSTER; }
DEVICE int cluster_count() { return gridDim.x / CLUSTER; }
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory"); }

// The shuffle tells the compiler that the value is uniform, so that wgmma's operands stay in uniform registers.
DEVICE int warpgroup_index() { return __shfl_sync(0xffffffff, threadIdx.x / WARPGROUP, 0); }
DEVICE int warp_index() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }

template <int COUNT>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// An mbarrier, by its shared address.
struct Barrier {
    u32 address;

    DEVICE void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }
    DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
    DEVICE void arrive_expecting(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }
    // Arrives at the same barrier in block `rank` of the cluster.
    DEVICE void arrive_in(int rank) const {
        asm volatile("{ .reg .b32 remote;\n mapa.shared::cluster.u32 remote, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address), "r"(rank) : "memory");
    }
    DEVICE void wait(u32 parity) const {
        asm volatile("{ .reg .pred done;\n AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra AGAIN; }" ::"r"(address), "r"(parity) : "memory");
    }
};

// Makes new barriers visible to the whole cluster. Every thread calls it.
DEVICE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    cluster_sync();
}

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Copies the box at (row, column) to shared memory. What lies outside the tensor arrives as zeros.
DEVICE void load_box(u32 to, const TensorMap& map, int row, int column, Barrier filled) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(to), "l"(&map), "r"(filled.address), "r"(column), "r"(row) : "memory");
}

DEVICE void load_box(u32 to, const TensorMap& map, int plane, int row, int column, Barrier filled) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5}], [%2];"
                 ::"r"(to), "l"(&map), "r"(filled.address), "r"(column), "r"(row), "r"(plane) : "memory");
}

// Copies a run of bytes, which is a multiple of 16.
DEVICE void load_bytes(u32 to, const void* from, int bytes, Barrier filled) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(filled.address) : "memory");
}

// Copies a box into every block of the cluster, with one read of L2.
DEVICE void broadcast_box(u32 to, const TensorMap& map, int row, int column, Barrier filled) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%3, %4}], [%2], %5;"
                 ::"r"(to), "l"(&map), "r"(filled.address), "r"(column), "r"(row),
                   "h"(static_cast<unsigned short>((1 << CLUSTER) - 1)) : "memory");
}

// One thread's place in a ring of buffers that a producer fills by TMA and consumer warps read.
// Consumers wait on a slot's `filled` barrier before they read it. The producer waits on its `emptied` barrier before
// it overwrites it, and that counts the consumers of the whole cluster, since each block broadcasts into all.
// BUFFERS and BARRIERS are offsets in shared memory.
template <int SLOTS, int SLOT_BYTES, int BUFFERS, int BARRIERS>
struct Ring {
    static constexpr int END = BUFFERS + SLOTS * SLOT_BYTES;
    static_assert(SLOT_BYTES % 1024 == 0, "the 128-byte swizzle repeats every 1024 bytes");

    int slot = 0;
    u32 lap = 0;

    DEVICE static Ring at(u32 count) { return {int(count % SLOTS), count / SLOTS % 2}; }
    DEVICE u32 buffer() const { return shared_address(shared_memory) + BUFFERS + slot * SLOT_BYTES; }
    DEVICE Barrier filled() const { return {shared_address(shared_memory) + BARRIERS + slot * 16}; }
    DEVICE Barrier emptied() const { return {filled().address + 8}; }
    DEVICE void advance() {
        if (++slot == SLOTS) slot = 0, lap ^= 1;
    }

    DEVICE static void init(int consumer_warps) {
        Ring ring;
        for (int i = 0; i < SLOTS; ++i, ring.advance()) {
            ring.filled().init(1);
            ring.emptied().init(consumer_warps * CLUSTER);
        }
    }
    // The producer waits until the slot is free, and announces the bytes that will arrive.
    DEVICE void claim(int bytes = SLOT_BYTES) const {
        emptied().wait(lap ^ 1);
        filled().arrive_expecting(bytes);
    }
    // The consumers call these two, a whole warp at a time.
    DEVICE void await() const { filled().wait(lap); }
    DEVICE void release() const {
        if (threadIdx.x % 32 < CLUSTER) emptied().arrive_in(threadIdx.x % 32);
    }
};

// Stores 8x8 matrices to shared memory; lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void store_matrices(u32 row, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(row), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

DEVICE void store_transposed(u32 row, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(row), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

DEVICE void store_transposed(u32 row, u32 a, u32 b) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 ::"r"(row), "r"(a), "r"(b) : "memory");
}
