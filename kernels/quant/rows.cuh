// What expand.cu, compress.cu and copy_rows.cu share:
// destination[destination.indices[row]] = source[source.indices[row]], where no indices mean the row itself.
#pragma once
#include "quant/blocks.cuh"

struct Indices {
    const void* values;
    int wide;  // I64, not I32.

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
    i64 limit;  // Of any indices.
    Alarm alarm;

    // One index out of range has raised the alarm, which stops the whole transfer before any write.
    DEVICE bool in_range() const { return !limit || !alarm.raised || !*alarm.raised; }
    // Reading need not wait for that: such an index reads the last row.
    DEVICE const u8* source_row(i64 row) const {
        const Indices& indices = source.indices;
        return source.data + (indices.values ? min(u64(indices[row]), u64(limit - 1)) : row) * source.stride;
    }
};
