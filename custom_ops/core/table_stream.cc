// How a table reads out and takes in whole rows.

#include <algorithm>

#include "core/error.h"
#include "core/simd.h"
#include "core/table.h"

namespace embedvar {
namespace {

// Returns the highest version.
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
  return newest;
}

Usage UsageIn(const Rows& rows, size_t i) {
  return rows.frequencies ? Usage(rows.frequencies[i], rows.versions[i]) : Usage(0, kNeverTrained);
}

// Puts the keys that have a row first, and returns the references.
std::vector<Ref> FindRowsFirst(const KeyStore& store, Chunk* chunk) {
  std::vector<int64_t>& keys = chunk->keys;
  std::vector<Ref> refs = store.index.Find(keys.data(), keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    if (!HasRow(refs[i])) continue;
    std::swap(keys[i], keys[chunk->count]);
    std::swap(refs[i], refs[chunk->count++]);
  }
  return refs;
}

// Fills in the values of the chunk's rows, and the slots that its progress lists.
void CopyRows(const KeyStore& store, const Ref* refs, Chunk* chunk) {
  const size_t count = chunk->count, width = store.codec.width();
  const size_t slot_width = TotalWidth(chunk->progress.slots);
  chunk->values.resize(count * width);
  chunk->slots.resize(count * slot_width);
  const auto copy = [&](size_t i, const char* values, const float* slots) {
    store.codec.Decode(values, chunk->values.data() + i * width);
    std::copy_n(slots, slot_width, chunk->slots.data() + i * slot_width);
  };

  const size_t ahead = Lookahead(store.hot.row_bytes());
  for (size_t i = 0; i < count; ++i) {
    if (i + ahead < count && IsHot(refs[i + ahead])) store.hot.PrefetchRow(refs[i + ahead]);
    if (IsHot(refs[i])) copy(i, store.hot.values(refs[i]), store.hot.slots(refs[i]));
  }
  if (!store.tier) return;
  const Tier::Fetched cold = store.tier->Fetch(chunk->keys.data(), refs, count);
  for (const auto [i, number] : cold.uses()) copy(i, cold.values(number), cold.slots(number));
}

}  // namespace

void Table::RequireGeneration(uint64_t generation) const {
  if (generation != generation_) {
    Fail(Fault::kInterrupted, "the table was cleared or restored meanwhile. Try again.");
  }
}

std::pair<Origin, uint64_t> Table::ReadOrigin() const {
  const auto lock = LockToRead();
  return {origin_, generation_};
}

Chunk Table::ReadChunk(uint64_t generation, uint64_t first_hash, size_t max_bytes,
                       Detail detail) const {
  const auto lock = LockToRead();
  RequireGeneration(generation);
  KeyStore& store = *keys_;
  const bool everything = detail == Detail::kEverything, with_cells = everything && store.bloom;
  Chunk chunk;
  if (everything) chunk.progress = progress_;

  uint64_t last_hash = kLastHash;
  if (with_cells) {
    max_bytes /= 2;
    const size_t last =
        (first_hash >> BucketRange::kShift) + max_bytes / store.bloom->bucket_bytes();
    if (last >> kBucketBits == 0)
      last_hash = last << BucketRange::kShift | kLastHash >> kBucketBits;
  }
  const size_t key_bytes =
      (width() + TotalWidth(chunk.progress.slots)) * sizeof(float) + 3 * sizeof(int64_t);
  chunk.first_hash = first_hash;
  chunk.last_hash = store.index.Scan(first_hash, last_hash, max_bytes / key_bytes + 1, &chunk.keys);
  const std::vector<Ref> refs = FindRowsFirst(store, &chunk);
  CopyRows(store, refs.data(), &chunk);
  if (!everything) {
    chunk.keys.resize(chunk.count);
    return chunk;
  }

  chunk.frequencies.resize(refs.size());
  chunk.versions.resize(refs.size());
  for (size_t i = 0; i < refs.size(); ++i) {
    const Usage usage = store.usage(refs[i]);
    chunk.frequencies[i] = usage.frequency();
    chunk.versions[i] = usage.version();
  }
  if (with_cells) {
    const BucketRange buckets(chunk.first_hash, chunk.last_hash);
    const Cells cells = store.bloom->Read(buckets);
    chunk.cell_blocks = cells.blocks;
    chunk.cell_bytes = cells.cell_bytes;
    chunk.cells.assign(cells.data, buckets.count * cells.bucket_bytes());
  }
  return chunk;
}

void Table::Write(const Rows& rows, const std::vector<Slot>& slots) {
  const auto lock = LockToWrite();
  Progress progress = progress_;
  if (progress.slots.empty() && !slots.empty()) {
    progress = {progress.clock, "", slots};
    progress.Validate(width());
  }
  for (const Slot& slot : slots) {
    const auto matches = [&](const Slot& s) { return SameSlot(s, slot); };
    if (std::none_of(progress.slots.begin(), progress.slots.end(), matches)) {
      Fail(Fault::kBadInput, "`rows.slots` has '", slot.name, "' of width ", slot.width,
           ", which the table's optimizer does not keep. Leave it out, or write to a new table.");
    }
  }
  progress.clock = std::max(progress.clock, ValidateUsage(rows) + 1);
  WriteLocked(rows, slots, std::move(progress));
}

// `progress` becomes the table's, and its slots those of every row. A key that comes as waiting
// gets a fresh row if this table would have admitted it.
void Table::WriteLocked(const Rows& rows, const std::vector<Slot>& given, Progress progress) {
  codec_.RequireInRange(rows.values, rows.count * width());
  KeyStore& store = *keys_;
  const size_t count = rows.count + rows.waiting;
  const auto admitted = [&](size_t i) {
    return i < rows.count || UsageIn(rows, i).frequency() >= options_.admission.min_count;
  };
  std::vector<Ref> refs = store.index.Find(rows.keys, count);
  size_t new_rows = 0;
  for (size_t i = 0; i < count; ++i)
    new_rows += admitted(i) && (!IsHot(refs[i]) || i >= rows.count);
  if (store.tier) store.tier->MakeRoomBeside(refs.data(), count, new_rows);
  Reserve(rows.keys, refs.data(), count, new_rows);
  store.waiting.Reserve(rows.waiting);
  const SlotMap copy(given, progress.slots), fresh({}, progress.slots);
  const Scratch<float> initial(width());
  if (auto slots = PrepareSlots(progress)) CommitSlots(std::move(*slots));
  progress_ = std::move(progress);

  const size_t given_width = TotalWidth(given);
  store.index.ForKeys(
      count, [&](size_t i) { return rows.keys[i]; },
      [&](size_t i) {
        const int64_t key = rows.keys[i];
        Ref ref = store.index.Find(key);  // again, since keys may repeat
        if (!admitted(i) && store.bloom) {
          store.Erase(&key, 1);
          return store.bloom->RaiseTo(key, UsageIn(rows, i).frequency());
        }
        RowStore* home = admitted(i) ? &store.hot : &store.waiting;
        if (ref == kAbsent || &store.StoreOf(ref) != home) ref = store.Move(key, ref, home);
        home->usage(ref) = UsageIn(rows, i);
        if (!admitted(i)) return;
        if (store.tier) store.tier->MarkChanged(&ref, 1);
        if (i < rows.count) {
          codec_.Encode(rows.values + i * width(), home->values(ref));
          copy(rows.slots + i * given_width, home->slots(ref));
        } else {
          origin_.initial_rows().Fill(key, initial.data());
          codec_.Encode(initial.data(), home->values(ref));
          fresh(nullptr, home->slots(ref));
        }
      });
  if (store.tier) store.tier->Tidy();
}

uint64_t Table::BeginRestore(Origin origin) {
  if (origin.width != width()) {
    Fail(Fault::kBadInput, "the saved rows have width ", origin.width, " and this table has width ",
         width(), ". Make the layer with `output_dim=", origin.width, "`.");
  }
  origin = Stored(std::move(origin));
  std::unique_lock lock(mutex_);
  Empty({});
  origin_ = std::move(origin);
  progress_ = {};
  trained_by_.clear();
  restoring_ = true;
  return generation_;
}

void Table::RestoreChunk(uint64_t generation, const Progress& saved, const Rows& rows,
                         BucketRange buckets, const Cells& cells) {
  saved.Validate(width());
  Progress progress = saved;
  progress.clock = std::max(progress.clock, ValidateUsage(rows));
  std::unique_lock lock(mutex_);
  RequireGeneration(generation);
  WriteLocked(rows, saved.slots, std::move(progress));
  if (keys_->bloom) keys_->bloom->Write(buckets, cells);
}

void Table::FinishRestore(uint64_t generation) {
  std::unique_lock lock(mutex_);
  RequireGeneration(generation);
  restoring_ = false;
}

}  // namespace embedvar
