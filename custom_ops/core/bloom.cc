#include "core/bloom.h"

#include <algorithm>
#include <cstring>

#include "core/simd.h"

namespace embedvar {
namespace {

constexpr int kCellsPerProbe = 6;
constexpr size_t kBuckets = 1 << kBucketBits;

}  // namespace

Bloom::Bloom(const Admission& admission)
    : most_(admission.min_count),
      blocks_(admission.bloom_blocks),
      probes_(admission.bloom_probes),
      cell_bytes_(most_ <= UINT8_MAX    ? 1
                  : most_ <= UINT16_MAX ? 2
                                        : 4),
      memory_(kBuckets * bucket_bytes()) {}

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
  const Prefetcher prefetch(kBlockCells * cell_bytes_);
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

void Bloom::Halve() noexcept {
  WithCells([count = kBuckets * blocks_ * kBlockCells](auto* cells) {
    Vectorized([=] {
      for (size_t i = 0; i < count; ++i) cells[i] /= 2;
    });
  });
}

Cells Bloom::Read(BucketRange buckets) const {
  return {blocks_, cell_bytes_, memory_.as<char>() + buckets.first * bucket_bytes()};
}

void Bloom::Write(BucketRange buckets, const Cells& saved) noexcept {
  WithCells([&](auto* cells) {
    cells += buckets.first * blocks_ * kBlockCells;
    for (size_t block = 0; block < buckets.count * blocks_; ++block, cells += kBlockCells) {
      // Blocks divide a range of hashes evenly. These are the saved ones that overlap this one.
      const size_t first = block * saved.blocks / blocks_;
      const size_t end = ((block + 1) * saved.blocks + blocks_ - 1) / blocks_;
      for (size_t i = first * kBlockCells; i < end * kBlockCells; ++i) {
        const int64_t count = std::min(saved.At(i), most_);
        if (count > cells[i % kBlockCells]) cells[i % kBlockCells] = count;
      }
    }
  });
}

}  // namespace embedvar
