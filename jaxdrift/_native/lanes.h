// The numbers that one thread works on at once: a vector of neighbouring cells on a CPU, and one cell on a GPU.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>
#include <utility>

#if VECTOR_BYTES == 64 && defined(__AVX512F__)
#define X86(name) _mm512_##name
#elif VECTOR_BYTES == 32 && defined(__AVX__)
#define X86(name) _mm256_##name
#elif VECTOR_BYTES == 16 && defined(__SSE2__)
#define X86(name) _mm_##name
#endif
#ifdef X86
// GCC 12 warns about its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#ifdef __CUDACC__
#define PORTABLE __host__ __device__ __forceinline__
// nvcc unrolls every loop that it can, which costs registers and minutes of compiling.
#define ROLLED _Pragma("unroll 1")
// nvcc may call a large lambda, which then no longer knows which memory its pointers are in.
#define INLINED __attribute__((always_inline))
#else
#define PORTABLE inline
#define ROLLED
#define INLINED
#endif

namespace jaxdrift {

#if VECTOR_BYTES
template <class T>
struct Vector {
  typedef T type __attribute__((vector_size(VECTOR_BYTES)));
};
template <class T>
using Lanes = typename Vector<T>::type;
template <class T>
constexpr int kLanes = VECTOR_BYTES / sizeof(T);

template <class V>
V absolute(V x) {
  using Bits = decltype(x < x);
  return V(Bits(x) & ~Bits(-V{}));
}

// `size` is positive.
template <class V>
V with_sign_of(V x, V size) {
  using Bits = decltype(x < x);
  return V((Bits(x) & Bits(-V{})) | Bits(size));
}

template <class V>
V square_root(V x) {
  V roots{};
  for (unsigned lane = 0; lane < sizeof x / sizeof x[0]; ++lane) roots[lane] = std::sqrt(x[lane]);
  return roots;
}

template <class V>
auto lane_sum(V x) {
  auto sum = x[0];
  for (unsigned lane = 1; lane < sizeof x / sizeof x[0]; ++lane) sum += x[lane];
  return sum;
}

template <class V>
bool any_less(V a, V b) {
#if defined(X86) && VECTOR_BYTES == 64
  if constexpr (sizeof a[0] == 8) {
    return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ);
  } else {
    return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
  }
#elif defined(X86)
  return sizeof a[0] == 8 ? X86(movemask_pd)(Lanes<double>(a < b)) : X86(movemask_ps)(Lanes<float>(a < b));
#else
  return lane_sum(a < b);
#endif
}
#else
template <class T>
using Lanes = T;
template <class T>
constexpr int kLanes = 1;

template <class T>
PORTABLE T absolute(T x) {
  return std::fabs(x);
}
template <class T>
PORTABLE T with_sign_of(T x, T size) {
  return std::copysign(size, x);
}
template <class T>
PORTABLE T square_root(T x) {
  return std::sqrt(x);
}
template <class T>
PORTABLE T lane_sum(T x) {
  return x;
}
template <class T>
PORTABLE bool any_less(T a, T b) {
  return a < b;
}
#endif

template <class V>
PORTABLE constexpr V smaller(V a, V b) {
  return a < b ? a : b;
}
template <class V>
PORTABLE constexpr V greater(V a, V b) {
  return a > b ? a : b;
}

// GCC compiles those to a comparison and a blend, though one instruction does the same.
#ifdef X86
inline Lanes<double> smaller(Lanes<double> a, Lanes<double> b) { return X86(min_pd)(a, b); }
inline Lanes<float> smaller(Lanes<float> a, Lanes<float> b) { return X86(min_ps)(a, b); }
inline Lanes<double> greater(Lanes<double> a, Lanes<double> b) { return X86(max_pd)(a, b); }
inline Lanes<float> greater(Lanes<float> a, Lanes<float> b) { return X86(max_ps)(a, b); }
#endif

// The divider takes 40 cycles for the roots of a vector. An estimate of 14 bits, corrected by the series of
// (1 − error)^(−1/2), takes 5, and is good to the last place.
#if defined(X86) && VECTOR_BYTES == 64
inline Lanes<double> square_root(Lanes<double> x) {
  const Lanes<double> reciprocal = _mm512_rsqrt14_pd(greater(x, Lanes<double>{} + DBL_MIN));
  const Lanes<double> root = x * reciprocal, error = 1 - root * reciprocal;
  return root + root * error * (0.5 + error * (0.375 + error * 0.3125));
}
#endif

// The vector that begins `kLag` lanes before `now`, where `before` comes just before it.
template <int kLag, class V, int... kLane>
V lagged(V before, V now, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(before, now, int(sizeof...(kLane)) - kLag + kLane...);
#else
  return __builtin_shuffle(before, now, decltype(now < now){int(sizeof...(kLane)) - kLag + kLane...});
#endif
}

// Subtracting zero changes no number, not even -0, so this compiles to a plain broadcast.
template <class T>
PORTABLE Lanes<T> in_every_lane(T x) {
  return x - Lanes<T>{};
}

template <class T>
PORTABLE Lanes<T> load(const T* cells) {
  if constexpr (kLanes<T> == 1) {
    return *cells;
  } else {
    Lanes<T> x;
    std::memcpy(&x, cells, sizeof x);
    return x;
  }
}

// The least multiple of the lanes that is at least `count`.
template <class T>
PORTABLE constexpr int in_whole_vectors(int count) {
  return (count + kLanes<T> - 1) / kLanes<T> * kLanes<T>;
}

// `cells` is aligned to a whole vector.
template <class T>
PORTABLE void store(T* cells, Lanes<T> x) {
  *reinterpret_cast<Lanes<T>*>(cells) = x;
}

}  // namespace jaxdrift
