#pragma once

#include <cstdint>
#include <memory>

#include "core/error.h"
#include "core/hash.h"
#include "core/simd.h"

namespace embedvar {

inline void RequireNumberable(size_t count) {
  constexpr size_t kMost = size_t{1} << 30;
  if (count > kMost)
    Fail(Fault::kBadInput, "a step takes at most ", kMost, " ids. Received: ", count);
}

// Numbers the distinct ones of keys[1] to keys[count] from 1, in the order they first appear, and
// moves each to keys[its number]. Returns how many there are. keys[0] is overwritten.
//
// Calls visit(i, number, next) for keys[i + 1], where `next` is the number of the next new key.
template <class Visit>
size_t NumberKeys(int64_t* keys, size_t count, const Visit& visit) {
  static const uint64_t secret = RandomBits() | 1;  // so that chosen ids cannot collide
  int bits = 4;
  while (size_t{1} << bits < 3 * count) ++bits;
  const size_t mask = (size_t{1} << bits) - 1;
  const std::unique_ptr<uint32_t[]> table(new uint32_t[mask + 1]());
  size_t distinct = 0;
  Vectorized([&distinct, visit, keys, count, bits, mask, numbers = table.get(), factor = secret] {
    uint32_t next = 1;
    for (size_t i = 0; i < count; ++i) {
      // Number 0 marks a vacancy. It is made to match, so that a new key takes no branch.
      const int64_t key = keys[0] = keys[i + 1];
      size_t slot = HashOf(key) * factor >> (64 - bits);
      while (keys[numbers[slot]] != key) slot = (slot + 1) & mask;
      const uint32_t is_new = numbers[slot] == 0, number = numbers[slot] | (next & -is_new);
      numbers[slot] = number;
      keys[next] = key;
      visit(i, number, next);
      next += is_new;
    }
    distinct = next - 1;
  });
  return distinct;
}

}  // namespace embedvar
