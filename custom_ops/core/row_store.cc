#include "core/row_store.h"

#include "core/error.h"

namespace embedvar {

SlotMap::SlotMap(const std::vector<Slot>& from, const std::vector<Slot>& to) {
  for (const Slot& slot : to) {
    Piece piece{false, 0, slot.width, slot.initial};
    for (const Slot& source : from) {
      piece.given = SameSlot(source, slot);
      if (piece.given) break;
      piece.source += source.width;
    }
    pieces_.push_back(piece);
  }
}

void SlotMap::operator()(const float* from, float* to) const {
  for (const Piece& piece : pieces_) {
    to = piece.given ? std::copy_n(from + piece.source, piece.width, to)
                     : std::fill_n(to, piece.width, piece.initial);
  }
}

RowStore::RowStore(size_t width, size_t slot_width) : width_(width), slot_width_(slot_width) {
  Resize(1);
}

void RowStore::Resize(size_t capacity) {
  capacity_ = std::min(capacity_, capacity);  // true of all three if one of them throws
  values_.Resize(capacity * width_ * sizeof(float));
  slots_.Resize(capacity * slot_width_ * sizeof(float));
  usage_.Resize(capacity * sizeof(Usage));
  capacity_ = capacity;
}

void RowStore::Reserve(size_t rows) {
  if (size() + rows > kMaxRows) {
    Fail(Fault::kExhausted, "a table holds at most ", kMaxRows, " rows in one process.");
  }
  const size_t needed = end_ + rows - std::min(rows, free_.size());
  if (needed <= capacity_) return;
  try {
    Resize(needed + needed / 2);  // untouched pages cost nothing
  } catch (const std::bad_alloc&) {
    Resize(needed);
  }
}

void RowStore::ReserveRemovals(size_t rows) {
  const size_t needed = free_.size() + rows;
  if (needed > free_.capacity()) free_.reserve(std::max(needed, 2 * free_.size()));
}

Ref RowStore::Add() noexcept {
  if (free_.empty()) return end_++;
  const Ref row = free_.back();
  free_.pop_back();
  return row;
}

RowStore::NewSlots RowStore::PrepareSlots(const SlotMap& map, size_t width) const {
  NewSlots fresh{Buffer(capacity_ * width * sizeof(float)), width};
  for (Ref row = 1; row < end_; ++row) map(slots(row), fresh.memory.as<float>() + row * width);
  return fresh;
}

void RowStore::CommitSlots(NewSlots slots) noexcept {
  slots_ = std::move(slots.memory);
  slot_width_ = slots.width;
}

void RowStore::Shrink(Index* index) {
  if (free_.size() <= size()) return;
  const size_t end = size() + 1;
  auto gap = free_.begin();
  index->ForEach([&](int64_t, Ref& row) {
    if (row < end) return;
    gap = std::find_if(gap, free_.end(), [&](Ref free) { return free < end; });
    std::copy_n(values(row), width_, values(*gap));
    std::copy_n(slots(row), slot_width_, slots(*gap));
    usage(*gap) = usage(row);
    row = *gap++;
  });
  free_ = std::vector<Ref>();
  end_ = end;
  Resize(end);
}

}  // namespace embedvar
