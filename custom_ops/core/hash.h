// The key hash. Saved tables and initial rows depend on it, so it never changes.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define EV_HOST_DEVICE __host__ __device__
#else
#define EV_HOST_DEVICE
#endif

namespace embedvar {

// SplitMix64's finalizer: one-to-one, and made of operations that stock TensorFlow ops have.
EV_HOST_DEVICE constexpr uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9u;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBu;
  return x ^ (x >> 31);
}

EV_HOST_DEVICE constexpr uint64_t HashOf(int64_t key) { return Mix(static_cast<uint64_t>(key)); }

// A bucket is the top bits of the hash, so a run of buckets is one range of hashes.
constexpr int kBucketBits = 12;
EV_HOST_DEVICE constexpr uint32_t BucketOf(int64_t key) {
  return HashOf(key) >> (64 - kBucketBits);
}

constexpr uint64_t kLastHash = ~uint64_t{0};

// A new unpredictable number, for what must never affect a result.
uint64_t RandomBits();

}  // namespace embedvar
