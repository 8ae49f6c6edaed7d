#pragma once

#include <cstddef>
#include <cstdint>

#include "core/hash.h"

namespace embedvar {

// Gives each key its first row, from a sample that the initializer drew once.
//
// The columns are cut into eight runs: column j is in run 8j / width. Byte r of the key's hash
// picks the sample row that run r is copied from, so a column keeps its own distribution.
struct InitialRows {
  static constexpr int kRuns = 8;
  static constexpr int kSampleRows = 256;

  const float* sample;
  int64_t sample_rows;
  size_t width;
  uint64_t seed;
  bool by_remainder;  // DeepRec's scheme instead: key k takes the whole row k mod sample_rows

  EV_HOST_DEVICE void Fill(int64_t key, float* row) const {
    if (by_remainder) {
      const int64_t remainder = key % sample_rows;
      const float* source = sample + (remainder < 0 ? remainder + sample_rows : remainder) * width;
      for (size_t j = 0; j < width; ++j) row[j] = source[j];
      return;
    }
    uint64_t bytes = Mix(HashOf(key) + seed);
    for (size_t run = 1, j = 0; run <= kRuns; ++run, bytes >>= 8) {
      const float* source = sample + (bytes & 0xFF) * width;
      for (const size_t end = (run * width + kRuns - 1) / kRuns; j < end; ++j) row[j] = source[j];
    }
  }
};

}  // namespace embedvar
