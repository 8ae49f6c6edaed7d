// Sets of buckets. In a cluster, each server's shard of a table is a Table that has some of them.
#pragma once

#include <bitset>
#include <string>
#include <string_view>

#include "core/hash.h"

namespace embedvar {

constexpr size_t kBuckets = size_t{1} << kBucketBits;
constexpr int kBucketShift = 64 - kBucketBits;

using Buckets = std::bitset<kBuckets>;

constexpr uint64_t FirstHashOf(size_t bucket) { return uint64_t{bucket} << kBucketShift; }
constexpr uint64_t LastHashOf(size_t bucket) {
  return FirstHashOf(bucket) | kLastHash >> kBucketBits;
}

// Those that have any hash from `first` to `last`.
inline Buckets BucketsOf(uint64_t first, uint64_t last) {
  return (~Buckets() << (first >> kBucketShift)) &
         (~Buckets() >> (kBuckets - 1 - (last >> kBucketShift)));
}

// One bit for each bucket, the lowest first.
inline std::string ToBytes(const Buckets& buckets) {
  std::string bytes(kBuckets / 8, '\0');
  for (size_t b = 0; b < kBuckets; ++b) bytes[b / 8] |= buckets[b] << b % 8;
  return bytes;
}
inline Buckets FromBytes(std::string_view bytes) {
  Buckets buckets;
  for (size_t b = 0; b < kBuckets && b / 8 < bytes.size(); ++b) {
    buckets[b] = bytes[b / 8] >> b % 8 & 1;
  }
  return buckets;
}

// What one shard holds of a table.
struct Share {
  Buckets buckets = ~Buckets();
  size_t before = 0;  // how many buckets the shards before it have

  // Its part of a limit on the whole table. The shards' parts add up to that exactly.
  size_t Of(size_t limit) const {
    const auto up_to = [&](size_t count) {
      return limit / kBuckets * count + limit % kBuckets * count / kBuckets;
    };
    return up_to(before + buckets.count()) - up_to(before);
  }
};

}  // namespace embedvar
