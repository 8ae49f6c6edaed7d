#include "core/followers.h"

#include <algorithm>
#include <utility>

#include "core/hash.h"

namespace embedvar {
namespace {

constexpr size_t kSmallJournal = 1 << 20;

}  // namespace

void SortDistinct(std::vector<int64_t>* keys) {
  std::sort(keys->begin(), keys->end(), [](int64_t a, int64_t b) { return HashOf(a) < HashOf(b); });
  keys->erase(std::unique(keys->begin(), keys->end()), keys->end());
}

size_t Followers::bytes() const {
  size_t keys = 0;
  for (const auto& [follower, journal] : journals_) keys += journal.keys.size();
  return keys * sizeof(int64_t);
}

template <class Update>
void Followers::KeepIf(const Update& update) noexcept {
  for (auto entry = journals_.begin(); entry != journals_.end();) {
    bool kept = false;
    try {
      kept = update(entry->second);
    } catch (const std::bad_alloc&) {
    }
    entry = kept ? std::next(entry) : journals_.erase(entry);
  }
}

void Followers::Note(int64_t key, size_t table_size) noexcept {
  KeepIf([&](Journal& journal) {
    journal.keys.push_back(key);
    if (journal.keys.size() < std::max(journal.next_purge, table_size)) return true;
    SortDistinct(&journal.keys);
    journal.next_purge = std::max(journal.next_purge, 2 * journal.keys.size());
    return journal.keys.size() < 2 * table_size + kSmallJournal;
  });
}

void Followers::NoteFallenCells() noexcept {
  for (auto& [follower, journal] : journals_) journal.all_cells = true;
}

void Followers::NoteNewSlots() noexcept {
  ++slot_changes_;
  KeepIf([](Journal& journal) { return !std::exchange(journal.has_new_slots, true); });
}

std::optional<Changes> Followers::Restart(uint64_t follower, SavePoint here, int64_t clock) {
  const auto [entry, is_new] = journals_.try_emplace(follower);
  Changes last = std::exchange(entry->second, {});
  last.slot_changes = slot_changes_;
  entry->second.parent = std::move(here);
  newest_clock_ = clock;
  return is_new ? std::nullopt : std::optional(std::move(last));
}

}  // namespace embedvar
