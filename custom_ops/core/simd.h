// Vector code, chosen at run time.
//
// Loops are written once, in plain C++. Vectorized() compiles its argument twice, for the baseline
// instruction set and for AVX2. Multiplies and adds are never fused, so both give the same bits.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/buffer.h"

namespace embedvar {

#if defined(__x86_64__) && !defined(EV_BASELINE_ONLY)
template <class Loop>
__attribute__((target("avx2,bmi,bmi2,f16c"), flatten)) void WithAvx2(const Loop& loop) {
  loop();
}

inline bool HasAvx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"); }
#else
template <class Loop>
void WithAvx2(const Loop&) {}

constexpr bool HasAvx2() { return false; }
#endif

template <class Loop>
void Vectorized(const Loop& loop) {
  HasAvx2() ? WithAvx2(loop) : loop();
}

// Calls loop(width). Narrow rows cost as much in loop control as in arithmetic, so the usual narrow
// widths arrive as constants.
template <class Loop>
void Vectorized(size_t width, const Loop& loop) {
  if (!HasAvx2()) return loop(width);
  if (width == 8) return WithAvx2([&] { loop(8); });
  if (width == 16) return WithAvx2([&] { loop(16); });
  if (width == 32) return WithAvx2([&] { loop(32); });
  WithAvx2([&] { loop(width); });
}

// The columns of a row, visited eight at a time. Columns must not depend on each other.
struct Columns {
  size_t width;

  template <class Visit>
  void ForEach(const Visit& visit) const {
    size_t j = 0;
    for (; j + 8 <= width; j += 8) Lanes<8>(j, visit);
    if (width & 4) Lanes<4>(j, visit), j += 4;
    if (width & 2) visit(j), visit(j + 1), j += 2;
    if (width & 1) visit(j);
  }

  // Adds in a fixed order.
  template <class Term>
  float Sum(const Term& term) const {
    float lanes[8] = {};
    size_t j = 0;
    for (; j + 8 <= width; j += 8) Lanes<8>(0, [&](size_t k) { lanes[k] += term(j + k); });
    float sum = ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
                ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
    for (size_t k = 0; k < width % 8; ++k) sum += term(j + k);
    return sum;
  }

  void Copy(const float* from, float* to) const {
    ForEach([=](size_t j) { to[j] = from[j]; });
  }
  float Dot(const float* a, const float* b) const {
    return Sum([=](size_t j) { return a[j] * b[j]; });
  }
  bool AllFinite(const float* row) const {
    return Sum([=](size_t j) { return row[j] * 0.0f; }) == 0;
  }

 private:
  template <size_t kLanes, class Visit>
  static void Lanes(size_t first, const Visit& visit) {
#pragma omp simd
    for (size_t k = 0; k < kLanes; ++k) visit(first + k);
  }
};

// Into the second-level cache, which can await more lines than the first.
inline void Prefetch(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");  // or else GCC drops calls of functions that do nothing but prefetch
}

// Asks for the cache lines of rows of one size.
class Prefetcher {
 public:
  explicit Prefetcher(size_t bytes)
      : bytes_(std::min(bytes, kMostBytes)), straddles_(bytes % kCacheLine != 0) {}

  void operator()(const void* row) const {
    const char* start = static_cast<const char*>(row);
    for (size_t offset = 0; offset < bytes_; offset += kCacheLine) Prefetch(start + offset);
    if (straddles_) Prefetch(start + bytes_ - 1);
  }

 private:
  static constexpr size_t kMostBytes = 1024;  // the processor follows a longer row by itself
  size_t bytes_;
  bool straddles_;
};

// How many keys ahead to prefetch, so that about the same number of lines is on its way.
inline size_t Lookahead(size_t row_bytes) {
  return std::clamp<size_t>(8192 / std::max<size_t>(row_bytes, 1), 4, 32);
}

}  // namespace embedvar
