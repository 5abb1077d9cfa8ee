// The type that the tensor cores multiply, from the macro OPERAND, and how PTX spells it.
#pragma once
#include "primitives/numbers.cuh"

struct e4m3 {
    u8 bits;
};

#ifndef OPERAND
#define OPERAND bf16
#endif

// The columns are the sums' type, their register constraint, the instruction's depth and types, and wgmma's options.
#define SPELL_bf16(X) X(float, "+f", "k16", ".f32.bf16.bf16", ", 1, 1, 0, 0")
#define SPELL_f16(X) X(float, "+f", "k16", ".f32.f16.f16", ", 1, 1, 0, 0")
#define SPELL_e4m3(X) X(float, "+f", "k32", ".f32.e4m3.e4m3", ", 1, 1")
#define SPELL_i8(X) X(int, "+r", "k32", ".s32.s8.s8", "")
#define SPELL_u8(X) X(int, "+r", "k32", ".s32.u8.u8", "")

#define SUM_TYPE(a, b, c, d, e) a
#define CONSTRAINT(a, b, c, d, e) b
#define DEPTH(a, b, c, d, e) c
#define TYPES(a, b, c, d, e) d
#define OPTIONS(a, b, c, d, e) e

#define PASTE(a, b) a##b
#define SPELL(type) PASTE(SPELL_, type)
#define OF_OPERAND(column) SPELL(OPERAND)(column)
#define SUM(x) OF_OPERAND(CONSTRAINT)(x)

using Operand = OPERAND;
using Sum = OF_OPERAND(SUM_TYPE);
