#include "core/bloom.h"

#include <algorithm>
#include <cstring>

#include "core/simd.h"

namespace embedvar {
namespace {

constexpr int kCellsPerProbe = 6;

bool IsEmpty(std::string_view cells) { return cells.find_first_not_of('\0') == cells.npos; }

}  // namespace

Bloom::Bloom(const Admission& admission)
    : most_(admission.min_count),
      blocks_(admission.bloom_blocks),
      probes_(admission.bloom_probes),
      cell_bytes_(most_ <= UINT8_MAX    ? 1
                  : most_ <= UINT16_MAX ? 2
                                        : 4),
      memory_(kBuckets * blocks_ * block_bytes()) {}

template <class Visit>
void Bloom::WithCells(const Visit& visit) const {
  if (cell_bytes_ == 1) return visit(memory_.as<uint8_t>());
  cell_bytes_ == 2 ? visit(memory_.as<uint16_t>()) : visit(memory_.as<uint32_t>());
}

// Calls visit(the number of the block's first cell, 36 bits that choose cells in it).
template <class Visit>
void Bloom::ForBlocksOf(int64_t key, const Visit& visit) const {
  const uint64_t hash = HashOf(key);
  for (size_t probe = 1; probe <= probes_; ++probe) {
    const uint64_t bits = Mix(hash + probe * 0x9E3779B97F4A7C15u);
    visit((BucketOf(key) * blocks_ + ((bits >> 36) * blocks_ >> 28)) * kBlockCells, bits);
  }
}

// Calls visit(cell) once for each of the key's cells in a block.
template <class Visit>
void Bloom::ForCellsOf(int64_t key, const Visit& visit) const {
  WithCells([&](auto* cells) {
    ForBlocksOf(key, [&](size_t first, uint64_t bits) {
      uint64_t chosen = 0;
      for (int i = 0; i < kCellsPerProbe; ++i, bits >>= 6) chosen |= uint64_t{1} << (bits & 63);
      for (; chosen != 0; chosen &= chosen - 1) visit(cells[first + __builtin_ctzll(chosen)]);
    });
  });
}

void Bloom::Prefetch(int64_t key) const {
  const Prefetcher prefetch(block_bytes());
  ForBlocksOf(key,
              [&](size_t first, uint64_t) { prefetch(memory_.as<char>() + first * cell_bytes_); });
}

int64_t Bloom::Estimate(int64_t key) const {
  int64_t least = most_;
  ForCellsOf(key, [&](int64_t cell) { least = std::min(least, cell); });
  return least;
}

void Bloom::Add(int64_t key, int64_t count) noexcept {
  ForCellsOf(key, [&](auto& cell) { cell = std::min(cell + count, most_); });
}

void Bloom::RaiseTo(int64_t key, int64_t count) noexcept {
  ForCellsOf(key, [&](auto& cell) { cell = std::max<int64_t>(cell, std::min(count, most_)); });
}

void Bloom::Halve(const Buckets& buckets) noexcept {
  WithCells([&, count = blocks_ * kBlockCells](auto* cells) {
    for (size_t bucket = 0; bucket < kBuckets; ++bucket, cells += count) {
      if (!buckets[bucket]) continue;
      Vectorized([=] {
        for (size_t i = 0; i < count; ++i) cells[i] /= 2;
      });
    }
  });
}

void Bloom::Clear(const Buckets& buckets) noexcept {
  const size_t size = blocks_ * block_bytes();
  for (size_t bucket = 0; bucket < kBuckets; ++bucket) {
    char* cells = memory_.as<char>() + bucket * size;
    // Pages that were never written stay free.
    if (buckets[bucket] && !IsEmpty({cells, size})) std::memset(cells, 0, size);
  }
}

uint64_t Bloom::LastHashWithin(uint64_t first_hash, size_t bytes) const {
  const size_t last = (first_hash >> kBucketShift) + bytes / (blocks_ * block_bytes());
  return LastHashOf(std::min(last, kBuckets - 1));
}

void Bloom::ReadBlock(size_t number, Chunk* chunk) const {
  const std::string_view block(memory_.as<char>() + number * block_bytes(), block_bytes());
  if (IsEmpty(block)) return;
  chunk->cell_blocks = blocks_;
  chunk->cell_bytes = cell_bytes_;
  chunk->block_numbers.push_back(number);
  chunk->cells += block;
}

void Bloom::ReadRange(Chunk* chunk) const {
  const bool ends_bucket = ~chunk->last_hash << kBucketBits == 0;
  const size_t end = ((chunk->last_hash >> kBucketShift) + ends_bucket) * blocks_;
  for (size_t number = (chunk->first_hash >> kBucketShift) * blocks_; number < end; ++number) {
    ReadBlock(number, chunk);
  }
}

void Bloom::ReadKeys(Chunk* chunk) const {
  for (const int64_t key : chunk->keys) {
    ForBlocksOf(key, [&](size_t first, uint64_t) { ReadBlock(first / kBlockCells, chunk); });
  }
}

void Bloom::Merge(const Cells& saved) noexcept {
  WithCells([&](auto* cells) {
    for (size_t k = 0; k < saved.count; ++k) {
      // Blocks divide a range of hashes evenly. These are the ones that the saved block overlaps.
      const size_t first = saved.numbers[k] * blocks_ / saved.blocks;
      const size_t end = ((saved.numbers[k] + 1) * blocks_ + saved.blocks - 1) / saved.blocks;
      for (size_t i = first * kBlockCells; i < end * kBlockCells; ++i) {
        const int64_t count = std::min(saved.At(k * kBlockCells + i % kBlockCells), most_);
        if (count > cells[i]) cells[i] = count;
      }
    }
  });
}

}  // namespace embedvar
