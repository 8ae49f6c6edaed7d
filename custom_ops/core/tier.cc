#include "core/tier.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/record.h"
#include "core/simd.h"

namespace embedvar {
namespace {

// Rows to demote are chosen within a window that moves round, which bounds the pause.
constexpr size_t kWindow = 1 << 15;
constexpr size_t kWindowShare = 8;
constexpr uint64_t kStays = UINT64_MAX;  // the rank of what cannot be demoted
constexpr size_t kWriteBytes = 256 << 10;
constexpr size_t kAhead = 8;

// The disk, as a multiple of the table's rows. Compaction starts at the first and keeps pace with
// the writes. At the second, it goes on until it has caught up.
constexpr double kRoomyDisk = 1.6, kFullDisk = 1.8;
constexpr size_t kCompactionPace = 4;

std::vector<int64_t> KeysOf(const std::vector<Address>& addresses) {
  std::vector<int64_t> keys(addresses.size());
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = addresses[i].key;
  return keys;
}

}  // namespace

Tier::Tier(KeyStore* keys, const std::vector<Slot>& slots)
    : keys_(*keys), settings_(keys->options.storage) {
  store_ =
      (settings_.rocksdb ? MakeRocksStore : MakeSegmentStore)(Folder::Open(settings_.ssd_path));
  layouts_ = PrepareSlots({{}, {}}, slots);
}

size_t Tier::capacity() const {
  return settings_.dram_bytes / (keys_.hot.row_bytes() + sizeof(HotNote));
}

size_t Tier::slots_offset() const { return record::SlotsOffset(keys_.codec.bytes()); }

std::vector<Tier::Layout> Tier::PrepareSlots(const SlotMap& map,
                                             const std::vector<Slot>& slots) const {
  std::vector<Layout> layouts;
  for (const Layout& old : layouts_) layouts.push_back({old.record_size, old.to_current.Then(map)});
  layouts.push_back({record::Size(keys_.codec.bytes(), TotalWidth(slots)), {slots, slots}});
  return layouts;
}

void Tier::Stamp(const Ref* refs, size_t count, uint32_t stamp) const {
  const auto touched = [&](size_t i) {
    return &hot_note(IsHot(refs[i]) ? refs[i] : kAbsent).touched;
  };
  for (size_t i = 0; i < count; ++i) {
    Prefetch(touched(std::min(i + 2 * kAhead, count - 1)));
    __atomic_store_n(touched(i), stamp, __ATOMIC_RELAXED);
  }
}

void Tier::Touch(const Ref* refs, size_t count) const { Stamp(refs, count, now_ + 1); }

void Tier::MarkChanged(const Ref* refs, size_t count) noexcept {
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) Prefetch(&hot_note(refs[i + kAhead]));
    if (refs[i] == kAbsent) continue;
    Forget(hot_note(refs[i]).key, refs[i]);
    hot_note(refs[i]).touched = now_;
  }
}

void Tier::Forget(int64_t key, Ref ref) noexcept {
  const Place place =
      IsHot(ref) ? std::exchange(hot_note(ref).copy, kNowhere) : cold_note(ref).place;
  if (place != kNowhere) store_->Release({key, place});
}

Tier::Fetched Tier::Fetch(const int64_t* keys, const Ref* refs, size_t count) const {
  std::vector<uint64_t> wanted;  // positions, and then their places above them
  for (size_t i = 0; i < count; ++i) {
    if (!IsCold(refs[i])) continue;
    wanted.push_back(i);
    keys_.cold.PrefetchBooks(refs[i]);
  }
  Fetched fetched;
  if (wanted.empty()) return fetched;
  for (uint64_t& entry : wanted) entry |= uint64_t{cold_note(refs[entry]).place} << 32;
  std::sort(wanted.begin(), wanted.end());
  std::vector<Address>& addresses = fetched.addresses_;
  for (const uint64_t entry : wanted) {
    const uint32_t position = entry, place = entry >> 32;
    if (addresses.empty() || addresses.back().place != place) {
      addresses.push_back({keys[position], place});
    }
    fetched.uses_.push_back({position, static_cast<uint32_t>(addresses.size() - 1)});
  }

  fetched.layout_ = layouts_.size() - 1;
  fetched.slots_offset_ = slots_offset();
  fetched.stride_ = layouts_.back().record_size - record::kKeyBytes - record::kChecksumBytes;
  fetched.rows_ = Scratch<char>(addresses.size() * fetched.stride_);
  store_->Read(addresses, [&](size_t i, uint32_t layout, std::string_view record) {
    if (layout >= layouts_.size() || record.size() != layouts_[layout].record_size) return false;
    if (!record::IsSound(record, settings_.checksum)) return false;
    if (record::KeyOf(record.data()) != addresses[i].key) return false;
    const char* values = record.data() + record::kKeyBytes;
    std::memcpy(fetched.values(i), values, slots_offset());
    layouts_[layout].to_current(reinterpret_cast<const float*>(values + slots_offset()),
                                fetched.slots(i));
    return true;
  });
  return fetched;
}

std::optional<Location> Tier::Locate(Ref ref) const {
  const std::optional<Location> location = store_->Locate(cold_note(ref).place);
  return location && location->layout == layouts_.size() - 1 ? location : std::nullopt;
}

// Gives a row in memory to those of the first `count` whose record is still the one that was read.
// Returns the rows, with kAbsent for the others.
std::vector<Ref> Tier::Adopt(const Fetched& fetched, size_t count) {
  RowStore& hot = keys_.hot;
  hot.Reserve(count);
  std::vector<Ref> refs = keys_.index.Find(KeysOf(fetched.addresses_).data(), count);
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count && IsCold(refs[i + kAhead])) keys_.cold.PrefetchBooks(refs[i + kAhead]);
    const auto [key, place] = fetched.addresses_[i];
    const Ref from = std::exchange(refs[i], kAbsent);
    if (!IsCold(from) || cold_note(from).place != place) continue;
    cold_note(from).place = kNowhere;  // the row takes the record over
    refs[i] = keys_.Move(key, from, &hot);
    hot_note(refs[i]) = {key, place, now_ + 1};
  }
  for (size_t i = 0; i < count; ++i) {
    hot.PrefetchRow(refs[std::min(i + kAhead, count - 1)]);
    std::memcpy(hot.values(refs[i]), fetched.values(i), keys_.codec.bytes());
    std::copy_n(fetched.slots(i), hot.slot_width(), hot.slots(refs[i]));
  }
  return refs;
}

void Tier::Offer(const Fetched& fetched) {
  if (fetched.layout_ != layouts_.size() - 1) return;
  MakeRoom(fetched.count());
  const size_t room = capacity() - std::min(capacity(), keys_.hot.size());
  Advance(Adopt(fetched, std::min(fetched.count(), room)).size());
  Compact();
}

void Tier::MakeRoomBeside(const Ref* refs, size_t count, size_t more) {
  Advance(more);
  if (keys_.hot.size() + more > capacity()) {
    Stamp(refs, count, now_);
    MakeRoom(more);
  }
  Compact();
}

void Tier::Bring(const int64_t* keys, Ref* refs, size_t count, size_t more) {
  MakeRoomBeside(refs, count, more + std::count_if(refs, refs + count, IsCold));
  const Fetched fetched = Fetch(keys, refs, count);
  const std::vector<Ref> rows = Adopt(fetched, fetched.count());
  for (const auto [position, number] : fetched.uses()) refs[position] = rows[number];
}

void Tier::Tidy() {
  Advance(0);
  MakeRoom(0);
  RowStore& hot = keys_.hot;
  if (hot.end() - hot.begin() > capacity()) {
    for (Ref row = hot.begin() + hot.size(); row < hot.end(); ++row) {
      if (!hot.usage(row).vacant()) keys_.index.Replace(hot_note(row).key, hot.Relocate(row));
    }
    hot.Truncate();
  }
  Compact();
}

// The lowest goes first. A row that was looked up lately and not yet trained goes last, since its
// step is probably on the way.
inline uint64_t Tier::Rank(Ref row, uint32_t patience) const {
  const uint32_t touched = hot_note(row).touched, age = now_ - (touched & ~1u);
  const uint64_t awaited = touched & (age <= patience);
  const Usage usage = keys_.hot.usage(row);
  const uint64_t frequency = std::min<int64_t>(usage.frequency(), INT32_MAX);
  const uint64_t stays = usage.vacant() | (age == 0);
  return stays * kStays | awaited << 63 | (settings_.policy == Policy::kLfu ? frequency << 32 : 0) |
         ~age;
}

// Leaves the rows that were touched at `now_`.
void Tier::MakeRoom(size_t incoming) {
  const RowStore& hot = keys_.hot;
  const size_t most = capacity();
  if (hot.size() + incoming <= most) return;
  const size_t spare = std::min(most / 32, kWindow / kWindowShare);  // so that writes are large
  const size_t goal = most - std::min(most, incoming + spare);
  const size_t span = hot.end() - hot.begin(), window = std::min(span, kWindow);
  for (size_t fruitless = 0; hot.size() > goal && fruitless < span;) {
    const size_t excess = hot.size() - goal;
    const size_t share = std::max(window / kWindowShare, excess * window / span + 1);
    std::vector<Ref> rows = Lowest(std::min(excess, share), window);
    fruitless = rows.empty() ? fruitless + window : 0;
    Demote(std::move(rows));
  }
}

// Returns up to `wanted` of the lowest rows in the next window, and some if it has any that may go.
std::vector<Ref> Tier::Lowest(size_t wanted, size_t window) {
  const RowStore& hot = keys_.hot;
  const uint32_t patience = std::min<size_t>(capacity(), INT32_MAX);
  const size_t first = hand_ < hot.end() ? hand_ : hot.begin();
  const auto row_at = [&, end = hot.end(), span = hot.end() - hot.begin()](size_t i) -> Ref {
    return first + i - (first + i < end ? 0 : span);
  };
  hand_ = row_at(window);

  // A sample draws a line a little above them, which leaves few to choose among.
  std::vector<uint64_t> sample;
  for (size_t i = 0; i < window; i += window / 512 + 1) sample.push_back(Rank(row_at(i), patience));
  const auto line =
      sample.begin() + std::min(sample.size() - 1, sample.size() * wanted / window * 5 / 4 + 4);
  std::nth_element(sample.begin(), line, sample.end());
  const uint64_t limit = std::min(*line, kStays - 1);

  struct Candidate {
    uint64_t rank;
    Ref row;
  };
  const Scratch<Candidate> candidates(window);
  Candidate *const begin = candidates.data(), *end = begin;
  for (size_t i = 0; i < window; ++i) {
    *end = {Rank(row_at(i), patience), row_at(i)};
    end += end->rank <= limit;
  }
  std::vector<Ref> rows(std::min<size_t>(wanted, end - begin));
  std::nth_element(begin, begin + rows.size(), end, [](auto a, auto b) { return a.rank < b.rank; });
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = candidates[i].row;
  return rows;
}

// Writes records: fill(i, where its values and slots go) returns the key of record i. Calls
// written(i, place) for each as soon as it is safe.
template <class Fill, class Written>
void Tier::Write(size_t count, const Fill& fill, const Written& written) {
  const size_t size = layouts_.back().record_size, most = std::min(count, kWriteBytes / size + 1);
  const uint32_t layout = layouts_.size() - 1;
  std::vector<char> buffer(most * size);
  for (size_t done = 0; done < count;) {
    Records records{buffer.data(), std::min(most, count - done), size, layout};
    for (size_t i = 0; i < records.count; ++i) {
      char* out = &buffer[i * size];
      record::Seal(fill(done + i, out + record::kKeyBytes), settings_.checksum, out, size);
    }
    while (records.count > 0) {
      const auto [first, taken] = store_->Append(records);
      for (size_t i = 0; i < taken; ++i) written(done++, first + i);
      records.data += taken * size;
      records.count -= taken;
    }
  }
}

void Tier::Demote(std::vector<Ref> rows) {
  const RowStore& hot = keys_.hot;
  keys_.cold.Reserve(rows.size());
  const size_t changed = std::partition(rows.begin(), rows.end(),
                                        [&](Ref row) { return hot_note(row).copy == kNowhere; }) -
                         rows.begin();
  const auto fill = [&](size_t i, char* out) {
    hot.PrefetchRow(rows[std::min(i + kAhead, changed - 1)]);
    std::memcpy(out, hot.values(rows[i]), keys_.codec.bytes());
    std::memcpy(out + slots_offset(), hot.slots(rows[i]), hot.slot_width() * sizeof(float));
    return hot_note(rows[i]).key;
  };
  Write(changed, fill, [&](size_t i, Place place) { hot_note(rows[i]).copy = place; });
  owed_bytes_ += kCompactionPace * changed * layouts_.back().record_size;

  const bool judged = keys_.options.eviction.l2_every > 0;
  const Scratch<float> values(judged * keys_.codec.width());
  const auto key_of = [&](size_t i) { return hot_note(rows[i]).key; };
  keys_.index.ForKeys(rows.size(), key_of, [&](size_t i) {
    const bool weak = judged && keys_.IsWeak(rows[i], values.data());
    const Place place = std::exchange(hot_note(rows[i]).copy, kNowhere);
    cold_note(keys_.Move(key_of(i), rows[i], &keys_.cold)) = {place, weak};
  });
}

void Tier::Compact() {
  const size_t row_bytes = keys_.row_count() * keys_.hot.row_bytes();
  const ColdStore::Move rewrite = [this](const auto& addresses) { Rewrite(addresses); };
  for (size_t covered = 1; covered > 0;) {
    covered = store_->Compact(row_bytes * (owed_bytes_ > 0 ? kRoomyDisk : kFullDisk), rewrite);
    owed_bytes_ -= covered > 0 ? std::min(covered, owed_bytes_) : owed_bytes_;
  }
}

void Tier::Rewrite(const std::vector<Address>& addresses) {
  const size_t count = addresses.size();
  const std::vector<int64_t> keys = KeysOf(addresses);
  std::vector<Ref> refs = keys_.index.Find(keys.data(), count);
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count && IsCold(refs[i + kAhead])) Prefetch(&cold_note(refs[i + kAhead]));
    const Ref ref = refs[i];
    if (IsHot(ref) && hot_note(ref).copy == addresses[i].place) Forget(keys[i], ref);
    if (!IsCold(ref) || cold_note(ref).place != addresses[i].place) refs[i] = kAbsent;
  }

  const Fetched fetched = Fetch(keys.data(), refs.data(), count);
  const auto fill = [&](size_t i, char* out) {
    std::memcpy(out, fetched.values(i), fetched.stride_);
    return fetched.addresses_[i].key;
  };
  Write(fetched.count(), fill, [&](size_t i, Place place) {
    store_->Release(fetched.addresses_[i]);
    cold_note(refs[fetched.uses_[i].position]).place = place;
  });
}

}  // namespace embedvar
