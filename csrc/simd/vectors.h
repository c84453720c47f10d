// Vectors of LANES 32-bit values, with what the compiler can do on any processor.
#pragma once

#include <utility>

#include "kernel_set.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace leadout {
namespace {

constexpr int kLanes = LANES;
constexpr int kVectors = kTile / kLanes;  // Vectors across a tile.

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t LaneBytes __attribute__((vector_size(kLanes)));

// 16 weights of each of kLanes rows, a row to a lane: weight = value * scale + offset.
// A signed format's value is its byte less 128. The others' is the byte itself, which is below 128.
struct Slice {
  Words bytes[4];
  Floats scale, offset;
};

// With memcpy in its place, GCC passes arrays of vectors through the stack.
template <class Vector>
struct __attribute__((packed, may_alias)) Unaligned {
  Vector value;
};

template <class Vector>
INLINE Vector load(const void* from) {
  return static_cast<const Unaligned<Vector>*>(from)->value;
}

template <class Vector>
INLINE void store(void* to, Vector vector) {
  static_cast<Unaligned<Vector>*>(to)->value = vector;
}

template <class T>
INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Adding this leaves the nearest integer in the low bits of a float.
constexpr float kRounder = 12582912.0f;
INLINE Ints nearest(Floats x) { return (Ints)(x + kRounder) - (Ints)splat(kRounder); }

// Every kStep-th lane of a and then b, from kFirst on. Compilers make one shuffle of it.
template <int kFirst, int kStep, class Vector>
INLINE Vector pick_lanes(Vector a, Vector b) {
  constexpr int kCount = sizeof a / 4;
  return [=]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return Vector{(kFirst + kStep * kLane < kCount ? a : b)[(kFirst + kStep * kLane) % kCount]...};
  }(std::make_integer_sequence<int, kCount>{});
}

// Combines the lanes by halves, which takes far fewer steps than one by one.
template <class Vector, class Combine, int kHalf = sizeof(Vector) / 8>
INLINE auto fold_lanes(Vector x, Combine combine) {
  if constexpr (kHalf == 0) {
    return x[0];
  } else {
    return fold_lanes<Vector, Combine, kHalf / 2>(combine(x, pick_lanes<kHalf, 1>(x, x)), combine);
  }
}

// Lane i combines all the lanes of vector(i), in some other order.
template <int kCount = kLanes, class Make, class Combine>
INLINE auto fold_each(Make vector, Combine combine, int first = 0) {
  if constexpr (kCount == 1) {
    return vector(first);
  } else {
    const auto a = fold_each<kCount / 2>(vector, combine, first);
    const auto b = fold_each<kCount / 2>(vector, combine, first + kCount / 2);
    return combine(pick_lanes<0, 2>(a, b), pick_lanes<1, 2>(a, b));
  }
}

template <class Vector>
INLINE auto lane_sum(Vector x) {
  return fold_lanes(x, [](auto a, auto b) { return a + b; });
}

template <class Vector>
INLINE float lane_max(Vector x) {
  return fold_lanes(x, [](auto a, auto b) { return larger(a, b); });
}

}  // namespace
}  // namespace leadout
