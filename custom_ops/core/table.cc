#include "core/table.h"

#include <algorithm>

#include "core/error.h"
#include "core/simd.h"

namespace embedvar {
namespace {

Origin Validated(Origin origin) {
  origin.Validate();
  return origin;
}

// Returns the lowest clock that is above all the versions.
int64_t ValidateUsage(const Rows& rows) {
  int64_t newest = kNeverTrained;
  for (size_t i = 0; rows.frequencies && i < rows.count + rows.waiting; ++i) {
    const int64_t frequency = rows.frequencies[i], version = rows.versions[i];
    if (frequency < 0 || frequency > kMaxCount || version < kNeverTrained || version >= kMaxCount) {
      Fail(Fault::kBadInput, "frequencies start at 0, versions start at -1, and both are below ",
           "2**48 - 2. Received: frequency ", frequency, " and version ", version, " for key ",
           rows.keys[i]);
    }
    newest = std::max(newest, version);
  }
  return newest + 1;
}

}  // namespace

Table::Table(std::string name, Origin origin)
    : name_(std::move(name)),
      width_(origin.width),
      origin_(Validated(std::move(origin))),
      store_(width_) {}

void Table::RequireWhole() const {
  if (restoring_) {
    Fail(Fault::kWrongState, "a restore is under way or has failed, so the table is incomplete. ",
         "Restore it from a sound file, or start afresh with `table.clear()`.");
  }
}

void Table::RequireGeneration(uint64_t generation) const {
  if (generation != generation_) {
    Fail(Fault::kInterrupted, "the table was cleared or restored meanwhile. Try again.");
  }
}

std::shared_lock<SharedMutex> Table::LockToRead() const {
  std::shared_lock lock(mutex_);
  RequireWhole();
  return lock;
}

std::unique_lock<SharedMutex> Table::LockToWrite() {
  std::unique_lock lock(mutex_);
  RequireWhole();
  return lock;
}

size_t Table::size() const {
  const auto lock = LockToRead();
  return store_.size();
}

std::vector<std::pair<std::string, int64_t>> Table::Stats() const {
  const auto lock = LockToRead();
  return {{"rows", store_.size()},
          {"bytes", index_.bytes() + store_.bytes() + origin_.sample.size() * sizeof(float)},
          {"clock", progress_.clock},
          {"non_finite_keys", non_finite_keys_}};
}

void Table::Inspect(const int64_t* keys, size_t count, int64_t* frequencies, int64_t* versions,
                    int32_t* tiers) const {
  const Scratch<Ref> refs(count);
  const auto lock = LockToRead();
  index_.Find(keys, count, refs.data());
  for (size_t i = 0; i < count; ++i) {
    const Usage usage = refs[i] == kAbsent ? Usage(0, kNeverTrained) : store_.usage(refs[i]);
    frequencies[i] = usage.frequency();
    versions[i] = usage.version();
    tiers[i] = refs[i] == kAbsent ? -1 : 0;
  }
}

Table::Reader::Reader(const Table& table, const int64_t* keys, size_t count)
    : lock_(table.LockToRead()), rows_(count + kPadding) {
  const Scratch<Ref> refs(count);
  table.index_.Find(keys, count, refs.data());
  const float* const values = table.store_.values(0);
  const size_t width = table.width_;
  size_t absent = 0;
  Vectorized([&] {
    for (size_t i = 0; i < count; ++i) {
      rows_[i] = values + refs[i] * width;
      absent += refs[i] == kAbsent;
    }
  });
  std::fill_n(rows_.data() + count, kPadding, values);
  if (absent == 0) return;

  unstored_ = Scratch<float>(absent * width);
  const InitialRows initial = table.origin_.initial_rows();
  float* row = unstored_.data();
  for (size_t i = 0; i < count; ++i) {
    if (refs[i] != kAbsent) continue;
    initial.Fill(keys[i], row);
    rows_[i] = row;
    row += width;
  }
}

// Reserves room and calls reserved(), after which nothing may fail. Then gives each key a row and
// calls set(position, row, is_new). Keys may repeat.
template <class Reserved, class Set>
void Table::AddKeys(const int64_t* keys, size_t count, const Reserved& reserved, const Set& set) {
  const Scratch<Ref> refs(count);
  index_.Find(keys, count, refs.data());
  std::vector<int64_t> absent;
  for (size_t i = 0; i < count; ++i) {
    if (refs[i] == kAbsent) absent.push_back(keys[i]);
  }
  index_.Reserve(absent.data(), absent.size());
  store_.Reserve(absent.size());
  reserved();
  for (size_t i = 0; i < count; ++i) {
    Ref row = refs[i] == kAbsent ? index_.Find(keys[i]) : refs[i];
    const bool is_new = row == kAbsent;
    if (is_new) {
      row = store_.Add();
      index_.Insert(&keys[i], 1, &row);
    }
    set(i, row, is_new);
  }
}

void Table::Insert(const int64_t* keys, size_t count, const float* values) {
  const auto lock = LockToWrite();
  const SlotMap fresh({}, progress_.slots);
  const auto set = [&](size_t i, Ref row, bool is_new) {
    std::copy_n(values + i * width_, width_, store_.values(row));
    if (!is_new) return;
    fresh(nullptr, store_.slots(row));
    store_.usage(row) = {0, kNeverTrained};
  };
  AddKeys(
      keys, count, [] {}, set);
}

void Table::Write(const Rows& rows, const std::vector<Slot>& slots) {
  const auto lock = LockToWrite();
  Progress progress = progress_;
  if (progress.slots.empty() && !slots.empty()) {
    progress = {progress.clock, "", slots};
    progress.Validate(width_);
  }
  for (const Slot& slot : slots) {
    const auto matches = [&](const Slot& s) { return SameSlot(s, slot); };
    if (std::none_of(progress.slots.begin(), progress.slots.end(), matches)) {
      Fail(Fault::kBadInput, "`rows.slots` has '", slot.name, "' of width ", slot.width,
           ", which the table's optimizer does not keep. Leave it out, or write to a new table.");
    }
  }
  WriteLocked(rows, slots, std::move(progress));
}

// Returns every row's slots under `next`, unless they stay as they are.
std::optional<RowStore::NewSlots> Table::PrepareSlots(const Progress& next) const {
  if (next.optimizer == progress_.optimizer && SameLayout(next.slots, progress_.slots)) return {};
  return store_.PrepareSlots(SlotMap(KeptSlots(progress_, next), next.slots),
                             TotalWidth(next.slots));
}

// `progress` becomes the table's, and its slots those of every row.
void Table::WriteLocked(const Rows& rows, const std::vector<Slot>& given, Progress progress) {
  progress.clock = std::max(progress.clock, ValidateUsage(rows));
  const SlotMap copy(given, progress.slots), fresh({}, progress.slots);
  const size_t given_width = TotalWidth(given);
  const InitialRows initial = origin_.initial_rows();
  const auto adopt_progress = [&] {
    if (auto slots = PrepareSlots(progress)) store_.CommitSlots(std::move(*slots));
    progress_ = std::move(progress);
  };
  const auto set = [&](size_t i, Ref row, bool) {
    if (i < rows.count) {
      std::copy_n(rows.values + i * width_, width_, store_.values(row));
      copy(rows.slots + i * given_width, store_.slots(row));
    } else {  // nothing makes a key wait here
      initial.Fill(rows.keys[i], store_.values(row));
      fresh(nullptr, store_.slots(row));
    }
    store_.usage(row) =
        rows.frequencies ? Usage(rows.frequencies[i], rows.versions[i]) : Usage(0, kNeverTrained);
  };
  AddKeys(rows.keys, rows.count + rows.waiting, adopt_progress, set);
}

void Table::Remove(const int64_t* keys, size_t count) {
  const auto lock = LockToWrite();
  store_.ReserveRemovals(std::min(count, store_.size()));
  for (size_t i = 0; i < count; ++i) {
    const Ref row = index_.Erase(keys[i]);
    if (row != kAbsent) store_.Remove(row);
  }
  try {
    store_.Shrink(&index_);
    index_.Shrink();
  } catch (const std::bad_alloc&) {
    // The keys are gone, and the next removal tries again to free their memory.
  }
}

void Table::Empty(size_t slot_width) {
  Index index;
  store_ = RowStore(width_, slot_width);
  index_ = std::move(index);
  ++generation_;
}

void Table::Clear() {
  std::unique_lock lock(mutex_);
  Empty(store_.slot_width());
  restoring_ = false;
}

std::pair<Origin, uint64_t> Table::ReadOrigin() const {
  const auto lock = LockToRead();
  return {origin_, generation_};
}

Chunk Table::ReadChunk(uint64_t generation, uint64_t first_hash, size_t max_bytes,
                       Detail detail) const {
  const auto lock = LockToRead();
  RequireGeneration(generation);
  const bool everything = detail == Detail::kEverything;
  Chunk chunk;
  if (everything) chunk.progress = progress_;
  const size_t slot_width = TotalWidth(chunk.progress.slots);
  const size_t key_bytes = (width_ + slot_width) * sizeof(float) + 3 * sizeof(int64_t);
  chunk.first_hash = first_hash;
  chunk.last_hash = index_.Scan(first_hash, max_bytes / key_bytes + 1, &chunk.keys);
  const size_t count = chunk.count = chunk.keys.size();

  const size_t ahead = Lookahead(key_bytes);
  std::vector<Ref> refs(count + ahead);
  index_.Find(chunk.keys.data(), count, refs.data());
  chunk.values.resize(count * width_);
  chunk.slots.resize(count * slot_width);
  chunk.frequencies.resize(everything ? count : 0);
  chunk.versions.resize(everything ? count : 0);
  const Prefetcher prefetch_values(width_ * sizeof(float)),
      prefetch_slots(slot_width * sizeof(float));
  for (size_t i = 0; i < count; ++i) {
    prefetch_values(store_.values(refs[i + ahead]));
    std::copy_n(store_.values(refs[i]), width_, chunk.values.data() + i * width_);
    if (!everything) continue;
    prefetch_slots(store_.slots(refs[i + ahead]));
    Prefetch(&store_.usage(refs[i + ahead]));
    std::copy_n(store_.slots(refs[i]), slot_width, chunk.slots.data() + i * slot_width);
    chunk.frequencies[i] = store_.usage(refs[i]).frequency();
    chunk.versions[i] = store_.usage(refs[i]).version();
  }
  return chunk;
}

uint64_t Table::BeginRestore(Origin origin) {
  origin.Validate();
  if (origin.width != width_) {
    Fail(Fault::kBadInput, "the saved rows have width ", origin.width, " and this table has width ",
         width_, ". Make the layer with `output_dim=", origin.width, "`.");
  }
  std::unique_lock lock(mutex_);
  Empty(0);
  origin_ = std::move(origin);
  progress_ = {};
  trained_by_.clear();
  restoring_ = true;
  return generation_;
}

void Table::RestoreChunk(uint64_t generation, const Progress& progress, const Rows& rows) {
  progress.Validate(width_);
  std::unique_lock lock(mutex_);
  RequireGeneration(generation);
  WriteLocked(rows, progress.slots, progress);
}

void Table::FinishRestore(uint64_t generation) {
  std::unique_lock lock(mutex_);
  RequireGeneration(generation);
  restoring_ = false;
}

}  // namespace embedvar
