// How a table reads out whole rows.

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/simd.h"
#include "core/table.h"

namespace embedvar {
namespace {

// The next of the changed keys. Returns the last hash of the range that they cover.
uint64_t NextChanged(const std::vector<int64_t>& changed, uint64_t first, uint64_t last,
                     size_t limit, std::vector<int64_t>* keys) {
  auto key = std::partition_point(changed.begin(), changed.end(),
                                  [&](int64_t one) { return HashOf(one) < first; });
  for (; key != changed.end() && HashOf(*key) <= last; ++key) {
    if (keys->size() == limit) return HashOf(keys->back());
    keys->push_back(*key);
  }
  return last;
}

// Puts the chunk's keys in the order that Chunk describes, and returns their references.
std::vector<Ref> Arrange(KeyStore& store, const Table::Linker& link, Chunk* chunk) {
  const std::vector<int64_t> keys = std::exchange(chunk->keys, {});
  const std::vector<Ref> found = store.index.Find(keys.data(), keys.size());
  std::vector<size_t> rows, linked, waiting;
  rows.reserve(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    if (link && i + 8 < keys.size() && IsCold(found[i + 8])) store.cold.PrefetchBooks(found[i + 8]);
    const auto where = link && IsCold(found[i]) ? store.tier->Locate(found[i]) : std::nullopt;
    if (const auto segment = where ? link(where->segment) : std::nullopt) {
      chunk->links.push_back({*segment, where->record});
      linked.push_back(i);
    } else if (found[i] == kAbsent) {
      chunk->removed.push_back(keys[i]);
    } else {
      (HasRow(found[i]) ? rows : waiting).push_back(i);
    }
  }
  chunk->count = rows.size();
  chunk->waiting = waiting.size();
  std::vector<Ref> refs;
  refs.reserve(keys.size());
  chunk->keys.reserve(keys.size());
  for (const auto* group : {&rows, &waiting, &linked}) {
    for (const size_t i : *group) {
      chunk->keys.push_back(keys[i]);
      refs.push_back(found[i]);
    }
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

void CopyUsage(KeyStore& store, const std::vector<Ref>& refs, Chunk* chunk) {
  chunk->frequencies.resize(refs.size());
  chunk->versions.resize(refs.size());
  for (size_t i = 0; i < refs.size(); ++i) {
    Prefetch(&store.usage(refs[std::min(i + 16, refs.size() - 1)]));
    const Usage usage = store.usage(refs[i]);
    chunk->frequencies[i] = usage.frequency();
    chunk->versions[i] = usage.version();
  }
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

bool Table::blank() const {
  const std::shared_lock lock(mutex_);
  return restoring_ && generation_ == 0;
}

Origin Table::origin() const {
  const std::shared_lock lock(mutex_);
  return origin_;
}

uint64_t Table::generation() const {
  const auto lock = LockToRead();
  return generation_;
}

Table::Following Table::Follow(uint64_t follower, SavePoint here) {
  const auto lock = LockToWrite();
  return {generation_, keys_->followers.Restart(follower, std::move(here), progress_.clock)};
}

void Table::Unfollow(uint64_t follower) {
  const std::unique_lock lock(mutex_);
  keys_->followers.Drop(follower);
}

Chunk Table::ReadChunk(uint64_t generation, uint64_t first_hash,
                       const ChunkRequest& request) const {
  const auto lock = LockToRead();
  RequireGeneration(generation);
  KeyStore& store = *keys_;
  if (request.changes && !store.followers.CanRepeat(*request.changes)) {
    Fail(Fault::kInterrupted, "another optimizer took over during the save. Save again.");
  }
  const Bloom* bloom = store.bloom && !request.values_only ? &*store.bloom : nullptr;
  const bool all_cells = bloom && (!request.changes || request.changes->all_cells);
  Chunk chunk;
  if (!request.values_only) chunk.progress = progress_;
  chunk.first_hash = first_hash;
  chunk.link_type = options_.row_type;
  chunk.value_type = request.value_type;

  const size_t max_bytes = request.max_bytes / (all_cells ? 2 : 1);
  const uint64_t last_hash = std::min(
      request.last_hash, all_cells ? bloom->LastHashWithin(first_hash, max_bytes) : kLastHash);
  const size_t key_bytes = (width() + TotalWidth(chunk.progress.slots)) * sizeof(float) +
                           3 * sizeof(int64_t) + (bloom && !all_cells ? bloom->key_bytes() : 0);
  const size_t limit = max_bytes / key_bytes + 1;
  chunk.last_hash = request.changes ? NextChanged(request.changes->keys, first_hash, last_hash,
                                                  limit, &chunk.keys)
                                    : store.index.Scan(first_hash, last_hash, limit, &chunk.keys);
  if (bloom) all_cells ? bloom->ReadRange(&chunk) : bloom->ReadKeys(&chunk);

  const std::vector<Ref> refs = Arrange(store, request.link, &chunk);
  CopyRows(store, refs.data(), &chunk);
  if (request.values_only) {
    chunk.keys.resize(chunk.count);
    chunk.waiting = 0;
  } else {
    CopyUsage(store, refs, &chunk);
  }
  return chunk;
}

}  // namespace embedvar
