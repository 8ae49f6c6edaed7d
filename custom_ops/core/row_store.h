// The rows of a table, by reference.
//
// Values, slots and usage are three parallel arrays. Lookups then touch values alone, rows stay
// aligned whatever the optimizer, and a new optimizer replaces the slots without moving a row.
// Row 0 is never handed out, so kAbsent is safe to prefetch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/buffer.h"
#include "core/index.h"
#include "core/rows.h"

namespace embedvar {

// A key's frequency and version, 48 bits each.
class Usage {
 public:
  Usage() = default;
  Usage(int64_t frequency, int64_t version)
      : frequency_low_(frequency),
        stamp_low_(version + 1),
        frequency_high_(frequency >> 32),
        stamp_high_((version + 1) >> 32) {}

  int64_t frequency() const { return int64_t{frequency_high_} << 32 | frequency_low_; }
  int64_t version() const { return (int64_t{stamp_high_} << 32 | stamp_low_) - 1; }
  void Count(int64_t occurrences, int64_t clock) {
    *this = {std::min(frequency() + occurrences, kMaxCount), clock};
  }

 private:
  uint32_t frequency_low_, stamp_low_;
  uint16_t frequency_high_, stamp_high_;
};

// Moves slots between two layouts by name. A slot that the source lacks gets its initial value.
class SlotMap {
 public:
  SlotMap(const std::vector<Slot>& from, const std::vector<Slot>& to);
  void operator()(const float* from, float* to) const;

 private:
  struct Piece {
    bool given;
    size_t source, width;
    float initial;
  };
  std::vector<Piece> pieces_;
};

class RowStore {
 public:
  static constexpr size_t kMaxRows = (size_t{1} << 31) - 2;

  explicit RowStore(size_t width, size_t slot_width = 0);

  size_t size() const { return end_ - 1 - free_.size(); }
  size_t bytes() const { return end_ * ((width_ + slot_width_) * sizeof(float) + sizeof(Usage)); }
  size_t slot_width() const { return slot_width_; }

  float* values(Ref row) const { return values_.as<float>() + row * width_; }
  float* slots(Ref row) const { return slots_.as<float>() + row * slot_width_; }
  Usage& usage(Ref row) const { return usage_.as<Usage>()[row]; }

  // Makes room, so that this many calls of Add, or of Remove, cannot fail.
  void Reserve(size_t rows);
  void ReserveRemovals(size_t rows);
  // The row's contents are undefined.
  Ref Add() noexcept;
  void Remove(Ref row) noexcept { free_.push_back(row); }

  // Changing the slots has two halves, of which only the first can fail. No Reserve comes between.
  struct NewSlots {
    Buffer memory;
    size_t width;
  };
  NewSlots PrepareSlots(const SlotMap& map, size_t width) const;
  void CommitSlots(NewSlots slots) noexcept;

  // Once half of the rows are free, closes the gaps and gives the memory back.
  void Shrink(Index* index);

 private:
  void Resize(size_t capacity);

  size_t width_, slot_width_;
  size_t end_ = 1, capacity_ = 0;
  Buffer values_, slots_, usage_;
  std::vector<Ref> free_;
};

}  // namespace embedvar
