// Entries by reference: the rows in memory, or the little that is kept for a key without one.
//
// Values, slots, usage and notes are parallel arrays. Lookups then touch values alone, rows stay
// aligned whatever the optimizer, and a new optimizer replaces the slots without moving a row.
// The first entry is never handed out, so kAbsent is safe to prefetch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/buffer.h"
#include "core/files.h"
#include "core/index.h"
#include "core/rows.h"
#include "core/simd.h"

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
  static Usage Vacant() { return {kMaxCount + 1, kNeverTrained}; }

  bool vacant() const { return frequency() > kMaxCount; }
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

  // The one map that does this and then `next`.
  SlotMap Then(SlotMap next) const;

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
  struct Shape {
    Ref base;     // its references lie above this,
    size_t most;  // and there are at most this many
    size_t value_bytes = 0, slot_width = 0, note_bytes = 0;
  };

  // With a folder, values and slots are in files there.
  explicit RowStore(Shape shape, std::shared_ptr<Folder> folder = nullptr);

  size_t size() const { return size_; }
  // The references that have been handed out, some of them vacant by now.
  Ref begin() const { return shape_.base + 1; }
  Ref end() const { return shape_.base + end_; }

  size_t slot_width() const { return shape_.slot_width; }
  size_t row_bytes() const { return shape_.value_bytes + slot_width() * sizeof(float); }
  size_t bytes() const { return end_ * (row_bytes() + sizeof(Usage) + shape_.note_bytes); }

  char* values(Ref ref) const { return values_.as<char>() + Number(ref) * shape_.value_bytes; }
  float* slots(Ref ref) const { return slots_.as<float>() + Number(ref) * slot_width(); }
  Usage& usage(Ref ref) const { return usage_.as<Usage>()[Number(ref)]; }
  template <class Note>
  Note& note(Ref ref) const {
    return notes_.as<Note>()[Number(ref)];
  }

  void PrefetchBooks(Ref ref) const {
    Prefetch(&usage(ref));
    Prefetch(notes_.as<char>() + Number(ref) * shape_.note_bytes);
  }
  void PrefetchRow(Ref ref) const {
    Prefetcher{shape_.value_bytes}(values(ref));
    Prefetcher{slot_width() * sizeof(float)}(slots(ref));
  }

  // Makes room, so that this many calls of Add cannot fail.
  void Reserve(size_t count);
  // The entry's contents are undefined, and the caller must set its usage.
  Ref Add() noexcept {
    ++size_;
    if (free_count_ == 0) return shape_.base + end_++;
    if (free_count_ > kAhead) PrefetchBooks(free_.as<Ref>()[free_count_ - kAhead]);
    return free_.as<Ref>()[--free_count_];
  }
  void Remove(Ref ref) noexcept {
    --size_;
    usage(ref) = Usage::Vacant();
    free_.as<Ref>()[free_count_++] = ref;
  }

  // Changing the slots has two halves, of which only the first can fail. No Reserve comes between.
  struct NewSlots {
    Buffer memory;
    size_t width;
  };
  NewSlots PrepareSlots(const SlotMap& map, size_t width) const;
  void CommitSlots(NewSlots slots) noexcept;

  // To close the gaps and give memory back, Relocate every stray and then Truncate.
  bool sparse() const { return free_count_ > size_; }
  bool IsStray(Ref ref) const { return ref - begin() - size_ < end_ - 1 - size_; }
  Ref Relocate(Ref stray) noexcept;
  void Truncate() noexcept;

 private:
  static constexpr size_t kAhead = 8;

  size_t Number(Ref ref) const { return ref - shape_.base; }
  void Resize(size_t capacity);

  Shape shape_;
  std::shared_ptr<Folder> folder_;
  size_t size_ = 0, end_ = 1, capacity_ = 0, free_count_ = 0;
  Buffer values_, slots_, usage_, notes_, free_;
};

}  // namespace embedvar
