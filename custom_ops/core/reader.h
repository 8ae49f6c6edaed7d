#pragma once

#include <shared_mutex>

#include "core/table.h"
#include "core/tier.h"

namespace embedvar {

// The rows of a batch of keys, as floats. It holds the table still, so that most need no copy.
class Table::Reader {
 public:
  Reader(const Table& table, const int64_t* keys, size_t count);

  // One for each key, and then kPadding more that are only good for prefetching.
  const float* const* rows() const { return rows_.data(); }
  static constexpr size_t kPadding = 32;

  // For Table::Offer, once no Reader of the caller's is left.
  ColdRows TakeColdRows() { return {table_.generation_, std::move(fetched_)}; }

 private:
  size_t PointIntoMemory(const Ref* refs, size_t count);
  void DecodeFromMemory(const Ref* refs, size_t count);
  void ReadCold(const int64_t* keys, const Ref* refs, size_t count);
  void MakeUpMissing(const int64_t* keys, const Ref* refs, size_t count, size_t missing);
  void ReadBase(const int64_t* keys, const Ref* refs, size_t count);

  const Table& table_;
  std::shared_lock<SharedMutex> lock_;
  const KeyStore& store_;
  Scratch<const float*> rows_;
  Scratch<float> decoded_, cold_, made_up_;
  Tier::Fetched fetched_;
  std::unique_ptr<Reader> base_;
};

}  // namespace embedvar
