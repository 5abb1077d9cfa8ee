// What expand.cu, compress.cu and copy_rows.cu share:
// destination[destination.indices[row]] = source[source.indices[row]]. A side with no indices uses `row` itself.
#pragma once
#include "quant/blocks.cuh"

struct Indices {
    const void* values;
    int wide;  // The indices are I64 if this is set, and otherwise I32.

    DEVICE i64 operator[](i64 i) const {
        return wide ? static_cast<const i64*>(values)[i] : static_cast<const i32*>(values)[i];
    }
};

struct Rows {
    u8* data;
    i64 stride;  // In bytes.
    Indices indices;

    DEVICE u8* operator[](i64 row) const { return data + (indices.values ? indices[row] : row) * stride; }
};

struct Transfer {
    Rows source, destination;
    i64 rows, width;
    i64 limit;  // Indices must be below this. It is 0 if there are none.
    Alarm alarm;

    // If any index is out of range, check_indices has raised the alarm, and the transfer must write nothing.
    DEVICE bool in_range() const { return !limit || !alarm.raised || !*alarm.raised; }
    // Reads need not wait for the alarm, since an index out of range is clamped to the last row.
    DEVICE const u8* source_row(i64 row) const {
        const Indices& indices = source.indices;
        return source.data + (indices.values ? min(u64(indices[row]), u64(limit - 1)) : row) * source.stride;
    }
};
