// Runs a recorded list of kernel calls, so that a whole forward pass crosses from Python once.
#pragma once

#include <utility>

#include "simd.h"

constexpr int kMaxArguments = 11;

// An argument is a pointer, an integer or the bits of a double.
struct Call {
  void (*kernel)(const int64_t* arguments);
  int64_t arguments[kMaxArguments];
};

template <class T>
static INLINE T argument(const int64_t* word) {
  return read<std::conditional_t<std::is_floating_point_v<T>, double, T>>(word);
}

template <class... Parameters, size_t... Index>
static INLINE void unpack(void (*kernel)(Parameters...), const int64_t* arguments,
                          std::index_sequence<Index...>) {
  kernel(argument<Parameters>(arguments + Index)...);
}

template <class... Parameters>
static INLINE void unpack(void (*kernel)(Parameters...), const int64_t* arguments) {
  static_assert(sizeof...(Parameters) <= kMaxArguments);
  unpack(kernel, arguments, std::index_sequence_for<Parameters...>());
}
