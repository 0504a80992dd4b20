// The AVX-512 instructions that simd.h uses, element by element, for a processor with only AVX2.
// Those that it has in assembly take their operands in the assembler's order.
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#define EMULATED __attribute__((noinline)) static

namespace emulated {

template <class T, class Register>
T get(const Register& from, int i) {
  T value;
  memcpy(&value, reinterpret_cast<const char*>(&from) + i * sizeof(T), sizeof(T));
  return value;
}

// A register whose element i, of type T, is element(i).
template <class Register, class T, class Element>
EMULATED Register make(Element element) {
  T values[sizeof(Register) / sizeof(T)];
  for (size_t i = 0; i < sizeof values / sizeof(T); i++) values[i] = T(element(i));
  return get<Register>(values, 0);
}

template <class Test>
EMULATED __mmask16 mask(Test test) {
  __mmask16 bits = 0;
  for (int i = 0; i < 16; i++) bits |= test(i) << i;
  return bits;
}

// The sum of the i-th N products.
template <int N, class A, class B, class X, class Y>
int32_t dot(const X& a, const Y& b, int i) {
  uint32_t sum = 0;
  for (int j = N * i; j < N * (i + 1); j++) sum += get<A>(a, j) * get<B>(b, j);
  return sum;
}

}  // namespace emulated

#define EACH(Register, T, ...) emulated::make<Register, T>([&](int i) { return __VA_ARGS__; })
#define AT(T, from) emulated::get<T>(from, i)
#define INSTRUCTION template <class B, class A, class To> EMULATED void

INSTRUCTION vfmadd231ps(B b, A a, To& to) { to = EACH(To, float, fmaf(a[i], b[i], to[i])); }
INSTRUCTION vpaddd(B b, A a, To& to) { to = EACH(To, uint32_t, AT(uint32_t, a) + AT(uint32_t, b)); }
INSTRUCTION vpaddw(B b, A a, To& to) { to = EACH(To, uint16_t, AT(uint16_t, a) + AT(uint16_t, b)); }
INSTRUCTION vpmaddwd(B b, A a, To& to) {
  to = EACH(To, int32_t, emulated::dot<2, int16_t, int16_t>(a, b, i));
}
INSTRUCTION vpmaddubsw(B b, A a, To& to) {
  to = EACH(To, int16_t, std::clamp(emulated::dot<2, uint8_t, int8_t>(a, b, i), -32768, 32767));
}
INSTRUCTION vpdpwssd(B b, A a, To& to) {
  to = EACH(To, int32_t, to[i] + emulated::dot<2, int16_t, int16_t>(a, b, i));
}
INSTRUCTION vpdpbusd(B b, A a, To& to) {
  to = EACH(To, int32_t, to[i] + emulated::dot<4, uint8_t, int8_t>(a, b, i));
}
// The bfloat16 instructions give bits of their own, so there is nothing to compare them with.
#define vdpbf16ps(...) abort()
#define vcvtneps2bf16(...) abort()

#undef _mm512_cmp_ps_mask
#undef _mm512_maskz_cvtps_ph
#undef _mm512_maskz_scalef_ps
#define _mm512_fmadd_ps(a, b, c) EACH(__m512, float, fmaf(a[i], b[i], c[i]))
#define _mm512_cmp_ps_mask(a, b, not_less) emulated::mask([&](int i) { return !(a[i] < b[i]); })
#define _mm512_movepi32_mask(a) emulated::mask([&](int i) { return AT(int32_t, a) < 0; })
#define _mm512_maskz_mov_ps(k, a) EACH(__m512, float, k >> i & 1 ? a[i] : 0)
#define _mm512_maskz_scalef_ps(k, a, n) EACH(__m512, float, k >> i & 1 ? ldexpf(a[i], n[i]) : 0)
#define _mm512_maskz_cvtph_ps(all, a) EACH(__m512, float, _cvtsh_ss(AT(uint16_t, a)))
#define _mm512_maskz_cvtps_ph(all, a, how) EACH(__m256i, uint16_t, _cvtss_sh(a[i], how))
#define _mm512_cvtepi8_epi16(a) EACH(__m512i, int16_t, AT(int8_t, a))
#define _mm512_set1_epi16(a) EACH(__m512i, int16_t, a)
#define _mm512_madd_epi16(a, b) EACH(__m512i, int32_t, emulated::dot<2, int16_t, int16_t>(a, b, i))
#define _mm512_maskz_broadcast_i32x4(all, a) EACH(__m512i, int32_t, emulated::get<int32_t>(a, i % 4))
#define _mm512_shuffle_epi8(a, b) \
  EACH(__m512i, uint8_t, emulated::get<uint8_t>(a, i / 16 * 16 + AT(uint8_t, b) % 16))

#define __AVX512F__ 1
#define __builtin_cpu_supports(feature) (getenv(feature) != nullptr)
