// The only file that knows the instruction set.
//
// Exactness rests on two rules. Work on a Vec is element by element, so its width cannot show in
// a result. Every sum across elements goes through Lanes: 16 partial sums and one fixed tree.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#if defined(__linux__)
#include <sys/auxv.h>
#endif
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

// kWidth is the floats in a register; kAccumulators is how many registers a tile may fill.
#if defined(__AVX512F__)
constexpr int kWidth = 16, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kWidth = 8, kAccumulators = 12;
#else
constexpr int kWidth = 4, kAccumulators = 24;
#endif

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;  // Then `fma` is many instructions.
#endif

constexpr int kLanes = 16;
constexpr int kParts = kLanes / kWidth;
constexpr float kInfinity = __builtin_inff();

typedef float Vec __attribute__((vector_size(kWidth * 4)));
typedef int32_t Ints __attribute__((vector_size(kWidth * 4)));
typedef uint32_t Words __attribute__((vector_size(kWidth * 4)));
typedef int16_t Shorts __attribute__((vector_size(kWidth * 2)));  // One for each float of a Vec.

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float x) { return x - Vec{}; }

#if !defined(__AVX2__) && !defined(__aarch64__)
__attribute__((noinline)) static Vec fma_by_element(Vec a, Vec b, Vec c) {
  for (int i = 0; i < kWidth; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
#endif

// a * b + c, rounded once.
INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#elif defined(__SSE2__)
  // A product of floats is exact as a double. Rounding the sum twice can go wrong only if it falls
  // halfway between two floats, which its last 29 bits show unless the float is subnormal.
  const auto half = [](Vec a, Vec b, Vec c) {
    return _mm_cvtps_pd(a) * _mm_cvtps_pd(b) + _mm_cvtps_pd(c);
  };
  const __m128d low = half(a, b, c);
  const __m128d high = half(_mm_movehl_ps(a, a), _mm_movehl_ps(b, b), _mm_movehl_ps(c, c));
  const Vec sum = _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
  const Ints tails = (Ints)_mm_shuffle_ps((Vec)low, (Vec)high, 0x88) << 3;
  const Ints size = (Ints)sum & INT32_MAX;
  const Ints doubtful = (tails == INT32_MIN) | ((size > 0) & (size <= 1 << 23));
  return __builtin_expect(_mm_movemask_ps((Vec)doubtful), 0) ? fma_by_element(a, b, c) : sum;
#else
  return fma_by_element(a, b, c);
#endif
}

// The same, for an inner loop that fills the registers with sums. Given a choice of instructions,
// GCC moves the sums from register to register and spills them.
INLINE Vec add_product(Vec a, Vec b, Vec sums) {
#if defined(__AVX2__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  return fma(a, b, sums);
#endif
}

// A choice of elements, and for each 2^n if it is chosen and otherwise 0. The whole number n, from
// -126 to 127, is given both as a float and in an integer's low bits.
#if defined(__AVX512F__)
using Kept = __mmask16;
INLINE Kept not_below(Vec x, float floor) {
  return _mm512_cmp_ps_mask(x, splat(floor), _CMP_NLT_UQ);
}
INLINE Vec or_zero(Vec x, Kept kept) { return _mm512_maskz_mov_ps(kept, x); }

struct PowerOfTwo {
  Vec n;
  Kept kept;

  static INLINE PowerOfTwo of(Vec n, Ints, Kept kept) { return {n, kept}; }
  INLINE Vec times(Vec x) const { return _mm512_maskz_scalef_ps(kept, x, n); }
};
#else
using Kept = Ints;
INLINE Kept not_below(Vec x, float floor) { return ~(x < floor); }
INLINE Vec or_zero(Vec x, Kept kept) { return (Vec)((Ints)x & kept); }

struct PowerOfTwo {
  Vec value;

  static INLINE PowerOfTwo of(Vec, Ints n, Kept kept) {
    return {(Vec)(((n + 127) & 255 & kept) << 23)};
  }
  INLINE Vec times(Vec x) const { return x * value; }
};
#endif

template <class T>
INLINE T read(const void* from) {
  T v;
  memcpy(&v, from, sizeof v);
  return v;
}

// Through memcpy, GCC would pass a tile's sums by way of the stack.
typedef Vec Unaligned __attribute__((aligned(4), may_alias));

INLINE Vec load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }

INLINE void store(float* to, Vec v) { *reinterpret_cast<Unaligned*>(to) = v; }

// Reads no further than `count` floats, which may be any number, even a negative one.
INLINE Vec load(const float* from, int64_t count, float fill = 0) {
  if (count >= kWidth) return load(from);
  float padded[kWidth];
  for (int i = 0; i < kWidth; i++) padded[i] = i < count ? from[i] : fill;
  return load(padded);
}

INLINE void store(float* to, Vec v, int64_t count) {
  if (count >= kWidth) return store(to, v);
  float padded[kWidth];
  store(padded, v);
  for (int i = 0; i < count; i++) to[i] = padded[i];
}

// Reads kWidth finite IEEE half-precision numbers.
INLINE Vec load_halves(const char* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(-1, read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  const Ints bits = __builtin_convertvector(read<Shorts>(from), Ints);
  return (Vec)(bits * 8192 & int32_t(0x8fffe000)) * 0x1p112f;
#endif
}

// The nearest half-precision numbers that are finite, and of two the even one. NaN gives the lowest.
INLINE Shorts round_to_halves(Vec x) {
  constexpr float kLargest = 65504;
  x = x > -kLargest ? x : splat(-kLargest);
  x = x < kLargest ? x : splat(kLargest);
#if defined(__AVX512F__)
  return (Shorts)_mm512_maskz_cvtps_ph(-1, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (Shorts)vcvt_f16_f32(x);
#else
  const Ints size = (Ints)x & INT32_MAX;
  const Ints normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Ints subnormal = (Ints)((Vec)size + 0.5f) - (Ints)splat(0.5f);  // In steps of 2^-24.
  const Ints sign = (Ints)x >> 31 & 0x8000;
  return __builtin_convertvector((size < 113 << 23 ? subnormal : normal) | sign, Shorts);
#endif
}

// Replaces each byte, which is below 16, by that entry of the table.
INLINE Words look_up(const uint8_t (&table)[16], Words bytes) {
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(-1, read<__m128i>(table)),
                                    (__m512i)bytes);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)),
                                    (__m256i)bytes);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8(read<uint8x16_t>(table), (uint8x16_t)bytes);
#else
  uint8_t each[sizeof bytes];
  memcpy(each, &bytes, sizeof bytes);
  for (uint8_t& byte : each) byte = table[byte];
  return read<Words>(each);
#endif
}

// Reads kWidth signed bytes.
INLINE Shorts load_bytes(const char* from) {
#if defined(__AVX512F__)
  return (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(from));
#elif defined(__AVX2__)
  return (Shorts)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(from)));
#else
  typedef int8_t Bytes __attribute__((vector_size(kWidth)));
  return __builtin_convertvector(read<Bytes>(from), Shorts);
#endif
}

// Writes integers from -128 to 127 as kWidth bytes.
INLINE void store_bytes(void* to, Ints v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v),
                                         _mm256_extracti128_si256((__m256i)v, 1));
  const __m128i bytes = _mm_packs_epi16(shorts, shorts);
#else
  typedef int8_t Bytes __attribute__((vector_size(kWidth)));
  const Bytes bytes = __builtin_convertvector(v, Bytes);
#endif
  memcpy(to, &bytes, kWidth);
}

// Reads 2 * kWidth signed bytes as pairs of 16-bit integers.
INLINE Ints load_byte_pairs(const char* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi16(read<__m256i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(from));
#else
  typedef int8_t Bytes __attribute__((vector_size(kWidth * 2)));
  typedef int16_t Pairs __attribute__((vector_size(kWidth * 4)));
  return (Ints) __builtin_convertvector(read<Bytes>(from), Pairs);
#endif
}

// Multiplies pairs of 16-bit integers and adds each pair's two products to its sum.
INLINE Ints add_pair_products(Ints a, Ints b, Ints sums) {
#if defined(__AVX2__)
  Ints products;  // In assembly, or the compiler regroups the sums and runs out of registers.
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=v"(products) : "v"(a), "v"(b));
  return sums;
#elif defined(__SSE2__)
  return sums + (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  const auto low = [](Ints pairs) { return ((pairs & 0xffff) ^ 0x8000) - 0x8000; };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

#if defined(__AVX2__)
// Multiplies unsigned bytes by signed ones, and adds each pair's two products, which must fit 16
// bits, to a 16-bit sum that may wrap around.
INLINE Ints add_byte_products(Words a, Ints b, Ints sums) {
  Ints products;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sums), "=v"(products) : "v"(a), "v"(b));
  return sums;
}

// The same with no sum.
INLINE Ints byte_products(Words a, Ints b) {
  Ints products;
  asm("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
  return products;
}

// The sum of each pair of 16-bit integers.
INLINE Ints sum_pairs(Ints pairs) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
#else
  return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
#endif
}
#endif

#if defined(__aarch64__)
// Armv8.2's dot product, of four signed bytes by four, is chosen at run time.
inline bool has_dot_products() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#else
  return false;
#endif
}

INLINE Ints add_dot_products(Words a, Ints b, Ints sums) {
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
}
#endif

// Instructions that only some AVX-512 processors have. They are written in assembly so that one
// build can hold them and choose at run time.
#if defined(__AVX512F__)
inline bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }
inline bool has_bfloat16_products() { return __builtin_cpu_supports("avx512bf16"); }

INLINE Ints add_pair_products_by_vnni(Ints a, Ints b, Ints sums) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// Of four unsigned bytes by four signed ones.
INLINE Ints add_quad_products_by_vnni(Words a, Ints b, Ints sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

INLINE Vec add_bfloat16_pair_products(Ints a, Ints b, Vec sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

INLINE Shorts round_to_bfloat16(Vec x) {
  Shorts rounded;
  asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
  return rounded;
}
#else
inline bool has_bfloat16_products() { return false; }
#endif

// first, first + 1, ...
INLINE Ints iota(int32_t first) {
  Ints v;
  UNROLL for (int i = 0; i < kWidth; i++) v[i] = i;
  return v + first;
}

INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
INLINE Vec to_floats(Ints v) { return __builtin_convertvector(v, Vec); }

// Element i is element i ^ Bit.
template <int Bit, class Vector>
INLINE Vector exchange(Vector v) {
  Vector exchanged;
  UNROLL for (int i = 0; i < kWidth; i++) exchanged[i] = v[i ^ Bit];
  return exchanged;
}

// Combines the elements whose places are the same below `Bit`, and gives each of them the result.
template <int Bit, class Combine>
INLINE Ints fold(Ints v, Combine combine) {
  if constexpr (Bit >= kWidth) return v;
  else return fold<2 * Bit>(combine(v, exchange<Bit>(v)), combine);
}

// Of any element, if one is NaN.
INLINE float largest(Vec v) {
  return ((Vec)fold<1>((Ints)v, [](Ints a, Ints b) { return (Ints)max((Vec)a, (Vec)b); }))[0];
}

// Bit i is set where element i of a comparison holds.
INLINE uint32_t bits_of(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

INLINE bool any(Ints mask) { return bits_of(mask); }

struct Lanes {
  Vec part[kParts] = {};

  INLINE float sum() const {
    float lane[kLanes];
    memcpy(lane, part, sizeof lane);
    UNROLL for (int half = kLanes / 2; half; half /= 2) {
      UNROLL for (int i = 0; i < half; i++) lane[i] += lane[i + half];
    }
    return lane[0];
  }
};

// Adds up term(i), the Vec of elements from i on, over [0, count). Element i goes to lane i % 16,
// and term must give zeros past the end.
template <class Term>
INLINE float sum(int64_t count, Term term) {
  Lanes lanes;
  for (int64_t i = 0; i < count; i += kLanes) {
    UNROLL for (int p = 0; p < kParts; p++) lanes.part[p] += term(i + p * kWidth);
  }
  return lanes.sum();
}

// Calls f with n, which is in [1, Max], as a compile-time constant.
template <int Max, class F>
INLINE void with_constant(int n, F f) {
  if constexpr (Max > 1) {
    if (n < Max) return with_constant<Max - 1>(n, f);
  }
  f(std::integral_constant<int, Max>());
}

template <int Locality = 2>
INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, 0, Locality);
  asm volatile("");  // Or GCC takes a function that only prefetches to do nothing, and drops it.
}
INLINE void prefetch_to_l1(const void* address) { prefetch<3>(address); }

INLINE void spin_pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}
