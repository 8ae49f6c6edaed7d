// A table from any int64 key to a row, its optimizer slots, a frequency and a version.
//
// Invariants, whenever the lock is not held for writing:
//  1. Each row is named by exactly one index entry, or is free.
//  2. Every row has the slots that `progress_` lists.
//  3. The clock is above every version.
//
// Thread-safe. Readers share one lock and a writer holds it for a whole batch, which its workers
// divide among themselves. A method that throws leaves the contents as they were.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <utility>
#include <vector>

#include "core/index.h"
#include "core/row_store.h"
#include "core/rows.h"
#include "core/shared_mutex.h"

namespace embedvar {

class Table {
 public:
  class Reader;
  class Update;  // in update.h

  Table(std::string name, Origin origin);

  const std::string& name() const { return name_; }
  size_t width() const { return width_; }

  size_t size() const;
  std::vector<std::pair<std::string, int64_t>> Stats() const;
  // For each key: its frequency, version and tier, or 0, -1 and -1 if it is absent.
  void Inspect(const int64_t* keys, size_t count, int64_t* frequencies, int64_t* versions,
               int32_t* tiers) const;

  // Sets the values of rows, and keeps the slots and usage of those that exist.
  void Insert(const int64_t* keys, size_t count, const float* values);
  // Adds or overwrites everything about the keys. `slots` describes `rows.slots`.
  void Write(const Rows& rows, const std::vector<Slot>& slots);
  void Remove(const int64_t* keys, size_t count);
  void Clear();

  // The row stream. A generation ends when the contents are replaced, and chunks of two
  // generations do not add up to a table.
  enum class Detail { kEverything, kValuesOnly };
  std::pair<Origin, uint64_t> ReadOrigin() const;
  Chunk ReadChunk(uint64_t generation, uint64_t first_hash, size_t max_bytes, Detail detail) const;

  // From BeginRestore until FinishRestore or Clear, the table refuses every other use.
  uint64_t BeginRestore(Origin origin);
  void RestoreChunk(uint64_t generation, const Progress& progress, const Rows& rows);
  void FinishRestore(uint64_t generation);

 private:
  std::shared_lock<SharedMutex> LockToRead() const;
  std::unique_lock<SharedMutex> LockToWrite();
  void RequireWhole() const;
  void RequireGeneration(uint64_t generation) const;
  void Empty(size_t slot_width);
  template <class Reserved, class Set>
  void AddKeys(const int64_t* keys, size_t count, const Reserved& reserved, const Set& set);
  std::optional<RowStore::NewSlots> PrepareSlots(const Progress& next) const;
  void WriteLocked(const Rows& rows, const std::vector<Slot>& given, Progress progress);

  const std::string name_;
  const size_t width_;

  mutable SharedMutex mutex_;
  Origin origin_;
  Progress progress_;
  Index index_;
  RowStore store_;
  std::vector<uint64_t> trained_by_;  // the optimizer objects that have made a step
  int64_t non_finite_keys_ = 0;
  uint64_t generation_ = 0;
  bool restoring_ = false;
};

// The rows of a batch of keys. It holds the table still, so that they need no copy.
class Table::Reader {
 public:
  Reader(const Table& table, const int64_t* keys, size_t count);

  // One for each key, and then kPadding more that are only good for prefetching.
  const float* const* rows() const { return rows_.data(); }
  static constexpr size_t kPadding = 32;

 private:
  std::shared_lock<SharedMutex> lock_;
  Scratch<const float*> rows_;
  Scratch<float> unstored_;
};

}  // namespace embedvar
