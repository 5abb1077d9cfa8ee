// Raises the alarm if any of `count` indices is not from 0 to `limit` - 1. It runs before the transfer that uses them.
#include "quant/rows.cuh"

extern "C" __global__ void check_indices(Indices indices, i64 count, i64 limit, Alarm alarm) {
    await_previous_kernel();
    if (item() < count && u64(indices[item()]) >= limit) alarm.raise();
}
