#include "core/reader.h"

#include "core/simd.h"

namespace embedvar {

Table::Reader::Reader(const Table& table, const int64_t* keys, size_t count)
    : table_(table), lock_(table.LockToRead()), store_(*table.keys_), rows_(count + kPadding) {
  const Scratch<Ref> refs(count);
  store_.index.Find(keys, count, refs.data());
  std::fill_n(rows_.data() + count, kPadding, nullptr);
  const size_t elsewhere = PointIntoMemory(refs.data(), count);
  if (!store_.codec.is_float()) DecodeFromMemory(refs.data(), count);
  if (store_.tier) ReadCold(keys, refs.data(), count);
  const size_t cold = fetched_.uses().size();
  if (elsewhere > cold) MakeUpMissing(keys, refs.data(), count, elsewhere - cold);
  if (table.base_) ReadBase(keys, refs.data(), count);
  table.hits_.fetch_add(count - elsewhere, std::memory_order_relaxed);
  if (cold > 0) table.misses_.fetch_add(cold, std::memory_order_relaxed);
}

void Table::Offer(const ColdRows& cold) const noexcept try {
  if (cold.rows.count() == 0) return;
  const std::unique_lock lock(mutex_);
  if (cold.generation == generation_ && !keys_->inherited()) keys_->tier->Offer(cold.rows);
} catch (const std::exception&) {
  // The lookup has its rows. The next write meets the same fault, and reports it.
}

// Returns the number of keys that have no row in memory.
size_t Table::Reader::PointIntoMemory(const Ref* refs, size_t count) {
  size_t elsewhere = 0;
  Vectorized([&, rows = rows_.data(), values = store_.hot.values(0), bytes = store_.codec.bytes()] {
    size_t others = 0;
    for (size_t i = 0; i < count; ++i) {
      rows[i] = reinterpret_cast<const float*>(values + (IsHot(refs[i]) ? refs[i] : 0) * bytes);
      others += !IsHot(refs[i]);
    }
    elsewhere = others;
  });
  return elsewhere;
}

void Table::Reader::DecodeFromMemory(const Ref* refs, size_t count) {
  const RowCodec& codec = store_.codec;
  const Prefetcher prefetch(codec.bytes());
  const size_t ahead = Lookahead(codec.bytes());
  decoded_ = Scratch<float>(count * codec.width());
  for (size_t i = 0; i < count; ++i) {
    prefetch(rows_[i + ahead]);
    if (!IsHot(refs[i])) continue;
    codec.Decode(store_.hot.values(refs[i]), &decoded_[i * codec.width()]);
    rows_[i] = &decoded_[i * codec.width()];
  }
}

void Table::Reader::ReadCold(const int64_t* keys, const Ref* refs, size_t count) {
  const size_t width = table_.width();
  store_.tier->Touch(refs, count);
  fetched_ = store_.tier->Fetch(keys, refs, count);
  cold_ = Scratch<float>(fetched_.count() * width);
  for (size_t i = 0; i < fetched_.count(); ++i) {
    store_.codec.Decode(fetched_.values(i), &cold_[i * width]);
  }
  for (const auto [position, number] : fetched_.uses()) rows_[position] = &cold_[number * width];
}

void Table::Reader::ReadBase(const int64_t* keys, const Ref* refs, size_t count) {
  base_ = std::make_unique<Reader>(*table_.base_, keys, count);
  for (size_t i = 0; i < count; ++i) rows_[i] = refs[i] == kAbsent ? base_->rows_[i] : rows_[i];
}

// A key without a row reads the filter's default value, or else its initial row.
void Table::Reader::MakeUpMissing(const int64_t* keys, const Ref* refs, size_t count,
                                  size_t missing) {
  const Admission& admission = store_.options.admission;
  if (admission.min_count > 0) {
    made_up_ = Scratch<float>(table_.width());
    std::fill_n(made_up_.data(), table_.width(), admission.default_value);
    for (size_t i = 0; i < count; ++i) rows_[i] = HasRow(refs[i]) ? rows_[i] : made_up_.data();
    return;
  }
  made_up_ = Scratch<float>(missing * table_.width());
  Vectorized(table_.width(), [&](size_t width) {
    InitialRows initial = table_.origin_.initial_rows();
    initial.width = width;
    float* row = made_up_.data();
    for (size_t i = 0; i < count; ++i) {
      if (HasRow(refs[i])) continue;
      initial.Fill(keys[i], row);
      rows_[i] = row;
      row += width;
    }
  });
}

}  // namespace embedvar
