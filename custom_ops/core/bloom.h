// A counting Bloom filter, for keys that wait for admission at no cost of their own.
//
// Each bucket has its own blocks of 64 cells, so cells move and are saved with their bucket. A key
// has six cells in each of a few blocks, which makes a probe one cache line. Cells stop at
// `min_count`, so the order in which keys are added does not matter.
#pragma once

#include <cstdint>
#include <vector>

#include "core/buckets.h"
#include "core/buffer.h"
#include "core/options.h"
#include "core/rows.h"

namespace embedvar {

class Bloom {
 public:
  static constexpr size_t kMostBlocks = 1 << 20;

  explicit Bloom(const Admission& admission);

  size_t bytes() const { return memory_.size(); }
  size_t key_bytes() const { return probes_ * block_bytes(); }

  void Prefetch(int64_t key) const;
  // Never less than the key's count, up to `min_count`.
  int64_t Estimate(int64_t key) const;
  void Add(int64_t key, int64_t count) noexcept;
  void RaiseTo(int64_t key, int64_t count) noexcept;
  void Halve(const Buckets& buckets) noexcept;
  void Clear(const Buckets& buckets) noexcept;

  // The end of a range of hashes whose cells take about so many bytes.
  uint64_t LastHashWithin(uint64_t first_hash, size_t bytes) const;
  // Both give a chunk the blocks that are not empty: those of the buckets that end in its range, or
  // those of its keys.
  void ReadRange(Chunk* chunk) const;
  void ReadKeys(Chunk* chunk) const;
  // Cells of another size or number are converted so that no estimate falls.
  void Merge(const Cells& cells) noexcept;

 private:
  size_t block_bytes() const { return kBlockCells * cell_bytes_; }
  void ReadBlock(size_t number, Chunk* chunk) const;
  template <class Visit>
  void ForBlocksOf(int64_t key, const Visit& visit) const;
  template <class Visit>
  void ForCellsOf(int64_t key, const Visit& visit) const;
  template <class Visit>
  void WithCells(const Visit& visit) const;

  int64_t most_;
  size_t blocks_, probes_, cell_bytes_;
  Buffer memory_;
};

}  // namespace embedvar
