// How attention's queries are divided. A unit is 64 queries for each block that works on it, and an item is a run of
// units of one head. A head is cut into tall items of three units, and then short items of two. The launcher chooses
// the mix that ends soonest. Items are numbered with the tall ones of all heads first.
#pragma once
#include "primitives/numbers.cuh"

constexpr int HEAD_DIM = 128;
// The softmax rescales a row only when a score exceeds its stored maximum by this many powers of two. Floats have the
// range for that, and it makes rescaling rare.
constexpr float MAX_LAG = 8;

struct Work {
    int tokens, heads, tall_items, short_items;

    DEVICE int count() const { return (tall_items + short_items) * heads; }
    DEVICE bool is_tall(int index) const { return index < tall_items * heads; }
    DEVICE int units(int index) const { return is_tall(index) ? 3 : 2; }
    DEVICE int head(int index) const {
        return is_tall(index) ? index / tall_items : (index - tall_items * heads) / short_items;
    }
    DEVICE int first_unit(int index) const {
        if (is_tall(index)) return 3 * (index - head(index) * tall_items);
        return 3 * tall_items + 2 * (index - tall_items * heads - head(index) * short_items);
    }
};
