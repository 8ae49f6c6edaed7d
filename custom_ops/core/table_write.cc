// How a table takes in whole rows.

#include <algorithm>
#include <utility>

#include "core/error.h"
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

}  // namespace

void Table::Write(const Rows& rows, const std::vector<Slot>& slots, int64_t least_clock) {
  const auto lock = LockToWrite();
  Progress progress = progress_;
  if (progress.slots.empty() && !slots.empty()) {
    progress = {progress.clock, "", slots};
  }
  for (const Slot& slot : slots) {
    const auto matches = [&](const Slot& s) { return SameSlot(s, slot); };
    if (std::none_of(progress.slots.begin(), progress.slots.end(), matches)) {
      Fail(Fault::kBadInput, "`rows.slots` has '", slot.name, "' of width ", slot.width,
           ", which the table's optimizer does not keep. Leave it out, or write to a new table.");
    }
  }
  progress.clock = std::max({progress.clock, ValidateUsage(rows) + 1, least_clock});
  progress.Validate(width());
  WriteLocked(rows, slots, std::move(progress));
}

// `progress` becomes the table's, and its slots those of every row. A key that comes as waiting
// gets a fresh row if this table would have admitted it. In a restore, keys without usage keep
// theirs.
void Table::WriteLocked(const Rows& rows, const std::vector<Slot>& given, Progress progress) {
  codec_.RequireInRange(rows.values, rows.count * width());
  KeyStore& store = *keys_;
  const size_t count = rows.count + rows.waiting;
  const auto admitted = [&](size_t i) {
    return i < rows.count ||
           (!options_.lookups_only && UsageIn(rows, i).frequency() >= options_.admission.min_count);
  };
  // In a restore nearly all keys are new, and reserving for all saves a search.
  const auto refs = restoring_ ? std::vector<Ref>(count) : store.index.Find(rows.keys, count);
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
        store.Note(key);
        Ref ref = store.index.Find(key);  // again, since keys may repeat
        if (!admitted(i) && store.bloom) {
          store.Erase(&key, 1);
          return store.bloom->RaiseTo(key, UsageIn(rows, i).frequency());
        }
        RowStore* home = admitted(i) ? &store.hot : &store.waiting;
        if (ref == kAbsent || &store.StoreOf(ref) != home) ref = store.Move(key, ref, home);
        if (rows.frequencies || !restoring_) home->usage(ref) = UsageIn(rows, i);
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

std::pair<uint64_t, Origin> Table::BeginRestore(std::optional<Origin> origin) {
  if (origin && origin->width != width()) {
    Fail(Fault::kBadInput, "the saved rows have width ", origin->width,
         " and this table has width ", width(), ". Make the layer with `output_dim=", origin->width,
         "`.");
  }
  if (origin) origin = Stored(std::move(*origin));
  const std::unique_lock lock(mutex_);
  Empty({});
  if (origin) origin_ = std::move(*origin);
  progress_ = {};
  trained_by_.clear();
  restoring_ = true;
  return {generation_, origin_};
}

uint64_t Table::BeginCover(const Table& base) {
  if (!options_.lookups_only || &base == this) Fail(Fault::kBadInput, "it cannot cover a table.");
  const uint64_t generation = BeginRestore(base.ReadOrigin().first).first;
  const std::unique_lock lock(mutex_);
  base_ = &base;
  return generation;
}

// To a lookup, a waiting key is as good as a removed one.
void Table::RestoreForLookups(Rows rows, const Rows& removed, int64_t clock) {
  if (base_) {
    WriteLocked({0, removed.count, removed.keys}, {}, {clock, {}, {}});
  } else {
    keys_->Erase(removed.keys, removed.count);
    keys_->Erase(rows.keys + rows.count, std::exchange(rows.waiting, 0));
  }
  WriteLocked(rows, {}, {clock, {}, {}});
}

bool Table::RestoreChunk(uint64_t generation, const Progress& saved, const Rows& rows,
                         const Rows& removed, const Cells& cells) {
  saved.Validate(width());
  Progress progress = saved;
  progress.clock = std::max(progress.clock, ValidateUsage(rows));
  const std::unique_lock lock(mutex_);
  RequireGeneration(generation);
  progress.clock = std::max(progress.clock, progress_.clock);  // shards are saved at other moments
  if (options_.lookups_only) {
    RestoreForLookups(rows, removed, progress.clock);
    return false;
  }
  keys_->Erase(removed.keys, removed.count);
  WriteLocked(rows, saved.slots, std::move(progress));
  if (keys_->bloom) keys_->bloom->Merge(cells);

  const Admission& admission = options_.admission;
  for (size_t i = rows.count; i < rows.count + rows.waiting; ++i) {
    if (keys_->bloom || UsageIn(rows, i).frequency() >= admission.min_count) return false;
  }
  return cells.count == 0 || cells.blocks == admission.bloom_blocks;
}

void Table::ClearCells(uint64_t generation, const Buckets& buckets) {
  const std::unique_lock lock(mutex_);
  RequireGeneration(generation);
  if (keys_->bloom) keys_->bloom->Clear(buckets);
}

// Each key goes where it will end up, so that waiting for its row takes no memory of its own.
void Table::Announce(uint64_t generation, const Rows& rows) {
  const int64_t newest = ValidateUsage(rows);
  const std::unique_lock lock(mutex_);
  RequireGeneration(generation);
  progress_.clock = std::max(progress_.clock, newest);
  KeyStore& store = *keys_;
  RowStore& home = store.tier ? store.cold : store.hot;
  store.index.Reserve(rows.keys, rows.count);
  home.Reserve(rows.count);
  store.index.ForKeys(
      rows.count, [&](size_t i) { return rows.keys[i]; },
      [&](size_t i) {
        const Ref ref = store.Move(rows.keys[i], store.index.Find(rows.keys[i]), &home);
        home.usage(ref) = UsageIn(rows, i);
        if (store.tier) home.note<Tier::ColdNote>(ref) = {kNowhere, false};
      });
}

void Table::FillAnnounced(uint64_t generation, const Progress& saved, const Rows& rows) {
  const std::unique_lock lock(mutex_);
  RequireGeneration(generation);
  std::vector<Slot> given = saved.slots;
  if (KeptSlots(saved, progress_).empty()) {  // another optimizer took over during the save
    for (Slot& slot : given) slot.name.clear();
  }
  WriteLocked(rows, given, progress_);
}

void Table::FinishRestore(uint64_t generation) {
  const std::unique_lock lock(mutex_);
  RequireGeneration(generation);
  const RowStore& cold = keys_->cold;
  for (Ref ref = cold.begin(); ref < cold.end(); ++ref) {
    if (!cold.usage(ref).vacant() && cold.note<Tier::ColdNote>(ref).place == kNowhere) {
      Fail(Fault::kDamaged, "the saved table lists a key without its row.");
    }
  }
  keys_->Shrink();
  restoring_ = false;
}

}  // namespace embedvar
