#include "core/row_store.h"

#include <cstring>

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

SlotMap SlotMap::Then(SlotMap next) const {
  for (Piece& piece : next.pieces_) {
    if (!piece.given) continue;
    auto source = pieces_.begin();
    for (size_t offset = 0; offset < piece.source;) offset += source++->width;
    piece = *source;
  }
  return next;
}

RowStore::RowStore(Shape shape, std::shared_ptr<Folder> folder)
    : shape_(shape), folder_(std::move(folder)), values_(folder_), slots_(folder_) {
  Resize(1);
}

void RowStore::Resize(size_t capacity) {
  capacity_ = std::min(capacity_, capacity);  // true of all arrays if one of them throws
  values_.Resize(capacity * shape_.value_bytes);
  slots_.Resize(capacity * slot_width() * sizeof(float));
  usage_.Resize(capacity * sizeof(Usage));
  notes_.Resize(capacity * shape_.note_bytes);
  free_.Resize(capacity * sizeof(Ref));
  capacity_ = capacity;
}

void RowStore::Reserve(size_t count) {
  if (size_ + count > shape_.most) {
    Fail(Fault::kExhausted, "one process holds at most ", shape_.most, " of a table's keys ",
         "in one tier.");
  }
  const size_t needed = end_ + count - std::min(count, free_count_);
  if (needed <= capacity_) return;
  try {
    Resize(needed + needed / (folder_ ? 8 : 2));  // untouched pages cost nothing, but in a file
  } catch (const std::exception&) {
    Resize(needed);
  }
}

RowStore::NewSlots RowStore::PrepareSlots(const SlotMap& map, size_t width) const {
  NewSlots fresh{Buffer(folder_), width};
  fresh.memory.Resize(capacity_ * width * sizeof(float));
  for (Ref ref = begin(); ref < end(); ++ref) {
    map(slots(ref), fresh.memory.as<float>() + Number(ref) * width);
  }
  return fresh;
}

void RowStore::CommitSlots(NewSlots slots) noexcept {
  slots_ = std::move(slots.memory);
  shape_.slot_width = slots.width;
}

Ref RowStore::Relocate(Ref stray) noexcept {
  Ref gap;
  do {
    gap = free_.as<Ref>()[--free_count_];
  } while (IsStray(gap));
  std::memcpy(values(gap), values(stray), shape_.value_bytes);
  std::copy_n(slots(stray), slot_width(), slots(gap));
  usage(gap) = usage(stray);
  const auto note = [&](Ref ref) { return notes_.as<char>() + Number(ref) * shape_.note_bytes; };
  std::memcpy(note(gap), note(stray), shape_.note_bytes);
  return gap;
}

void RowStore::Truncate() noexcept try {
  free_count_ = 0;
  end_ = size_ + 1;
  Resize(end_);
} catch (const std::exception&) {  // the arrays stay larger than they need be
}

}  // namespace embedvar
