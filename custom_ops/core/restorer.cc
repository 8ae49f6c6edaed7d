#include "core/restorer.h"

#include <algorithm>

#include "core/error.h"
#include "core/optimizer.h"
#include "core/record.h"

namespace embedvar {
namespace {

[[noreturn]] void FailOutOfOrder() {
  Fail(Fault::kDamaged, "a frame of the saved table is missing, repeated or from another save.");
}

[[noreturn]] void FailWithoutSegment() {
  Fail(Fault::kDamaged, "a segment of the saved table is missing or from another save.");
}

}  // namespace

void Restorer::Begin(const Frame& frame) {
  if (frame.kind == Frame::kDelta) {
    RequireComplete();
    if (frame.parent.stream_id != cursor_.stream_id || frame.width != width_) {
      Fail(Fault::kDamaged, "this delta was not saved after what '", frame.parent.file,
           "' now holds. One of them was replaced.");
    }
    if (frame.all_cells) table_->ClearCells(cursor_.generation);
    cursor_ = {frame.stream_id, cursor_.generation, 0, false};
    segments_.clear();
    return;
  }
  if (cursor_.stream_id != 0) FailOutOfOrder();
  width_ = frame.width;
  resize_ &= width_ != table_->width();
  auto [generation, origin] =
      table_->BeginRestore(resize_ ? std::nullopt : std::optional(frame.origin));
  if (resize_) own_origin_ = std::move(origin);
  cursor_ = {frame.stream_id, generation, 0, false};
}

void Restorer::Take(const Frame& frame) {
  if (frame.kind != Frame::kRows) return Begin(frame);
  if (cursor_.stream_id == 0 || frame.stream_id != cursor_.stream_id || cursor_.finished ||
      frame.first_hash != cursor_.next_hash || frame.width != width_) {
    FailOutOfOrder();
  }
  WithResized(frame.progress, frame.rows, [&](const Progress& progress, const Rows& rows) {
    exact_ &= table_->RestoreChunk(cursor_.generation, progress, rows, frame.removed, frame.cells);
  });
  exact_ &= !resize_ && frame.link_type == table_->row_type();
  if (frame.linked.count > 0) TakeLinks(frame);
  cursor_.Pass(frame.last_hash);
}

void Restorer::TakeLinks(const Frame& frame) {
  for (size_t i = 0; i < frame.linked.count; ++i) {
    const auto [number, record] = frame.links[i];
    if (number >= segment_sizes_.size()) FailWithoutSegment();
    if (!segments_.count(number)) segments_[number] = {frame.progress, frame.link_type, {}};
    if (record >= segment_sizes_[number] / RecordSize(number)) FailWithoutSegment();
    std::vector<uint32_t>& wanted = segments_[number].wanted;
    wanted.resize(std::max<size_t>(wanted.size(), record / 32 + 1));
    wanted[record / 32] |= 1u << record % 32;
    awaited_sum_ += HashOf(frame.linked.keys[i]);
  }
  awaited_ += frame.linked.count;
  table_->Announce(cursor_.generation, frame.linked);
}

size_t Restorer::RecordSize(uint32_t number) const {
  const auto segment = segments_.find(number);
  if (segment == segments_.end()) return 0;
  return record::Size(RowCodec(width_, segment->second.row_type).bytes(),
                      TotalWidth(segment->second.progress.slots));
}

void Restorer::TakeRecords(uint32_t number, std::string_view records, Checksum checksum) {
  Segment& segment = segments_.at(number);
  const RowCodec codec(width_, segment.row_type);
  const size_t size = RecordSize(number), slot_width = TotalWidth(segment.progress.slots);
  const size_t most = records.size() / size;
  std::vector<int64_t> keys;
  std::vector<float> values(most * width_), slots(most * slot_width);
  for (; !records.empty(); records.remove_prefix(size)) {
    if (records.size() < size || !record::IsSound(records.substr(0, size), checksum)) {
      Fail(Fault::kDamaged, "a row does not match its checksum.");
    }
    const size_t i = segment.next_record++;
    if (i / 32 >= segment.wanted.size() || !(segment.wanted[i / 32] >> i % 32 & 1)) continue;
    const char* row = records.data() + record::kKeyBytes;
    codec.Decode(row, &values[keys.size() * width_]);
    std::copy_n(reinterpret_cast<const float*>(row + record::SlotsOffset(codec.bytes())),
                slot_width, slots.data() + keys.size() * slot_width);
    awaited_sum_ -= HashOf(keys.emplace_back(record::KeyOf(records.data())));
  }
  awaited_ -= keys.size();
  const Rows rows{keys.size(), 0, keys.data(), nullptr, nullptr, values.data(), slots.data()};
  WithResized(segment.progress, rows, [&](const Progress& progress, const Rows& resized) {
    table_->FillAnnounced(cursor_.generation, progress, resized);
  });
}

void Restorer::RequireComplete() const {
  if (!cursor_.finished) Fail(Fault::kDamaged, "the saved table is missing or ends early.");
  if (awaited_ != 0 || awaited_sum_ != 0) FailWithoutSegment();
}

uint64_t Restorer::Finish() {
  RequireComplete();
  table_->FinishRestore(cursor_.generation);
  return cursor_.stream_id;
}

template <class Use>
void Restorer::WithResized(const Progress& saved, Rows rows, const Use& use) const {
  if (!resize_) return use(saved, rows);
  const size_t width = table_->width();
  Progress progress = saved;
  for (Slot& slot : progress.slots) {
    if (slot.width == width_ && !IsPerRow(progress.optimizer, slot)) slot.width = width;
  }
  std::vector<float> values(rows.count * width), slots(rows.count * TotalWidth(progress.slots));
  const float* from = rows.slots;
  float* to = slots.data();
  for (size_t i = 0; i < rows.count; ++i) {
    own_origin_.initial_rows().Fill(rows.keys[i], &values[i * width]);
    std::copy_n(rows.values + i * width_, std::min(width, width_), &values[i * width]);
    for (size_t s = 0; s < saved.slots.size(); ++s) {
      const size_t old_width = saved.slots[s].width, new_width = progress.slots[s].width;
      std::fill_n(to, new_width, saved.slots[s].initial);
      std::copy_n(from, std::min(old_width, new_width), to);
      from += old_width;
      to += new_width;
    }
  }
  rows.values = values.data();
  rows.slots = slots.data();
  use(progress, rows);
}

}  // namespace embedvar
