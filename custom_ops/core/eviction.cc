#include "core/eviction.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "core/tier.h"

namespace embedvar {
namespace {

constexpr size_t kEntryCost = 4;

using Stores = std::initializer_list<RowStore*>;

// One bit for each reference of a table.
class Marks {
 public:
  explicit Marks(const KeyStore& keys) {
    const auto words = [](const RowStore& store) { return (store.end() - store.begin()) / 64 + 2; };
    const Ref cold = 64 * words(keys.hot), waiting = cold + 64 * words(keys.cold);
    shifts_[2] = cold - kColdBase;
    shifts_[3] = waiting - kWaitingBase;
    words_.resize(words(keys.hot) + words(keys.cold) + words(keys.waiting));
  }

  // Marks those of a store's entries that pass the test, which costs about `cost` for each.
  template <class Test>
  void Add(const RowStore& store, const Test& test, Workers workers, size_t cost = kEntryCost) {
    const size_t base = store.begin() - 1, end = store.end();
    uint64_t* const words = &words_[Bit(base) / 64];
    workers.ForRanges((end - base + 63) / 64, 64 * cost, [&](size_t first, size_t last) {
      Test own = test;
      for (size_t word = first; word < last; ++word) {
        uint64_t bits = 0;
        const size_t start = base + 64 * word, stop = std::min(start + 64, end);
        for (size_t ref = start + (word == 0); ref < stop; ++ref) {
          Usage& usage = store.usage(ref);
          bits |= uint64_t{!usage.vacant() && own(ref, usage)} << ref % 64;
        }
        words[word] = bits;
      }
    });
  }

  size_t count() const {
    size_t count = 0;
    Vectorized([&] {
      for (const uint64_t word : words_) count += __builtin_popcountll(word);
    });
    return count;
  }
  bool operator()(Ref ref) const { return words_[Bit(ref) / 64] >> ref % 64 & 1; }

 private:
  Ref Bit(Ref ref) const { return ref + shifts_[ref >> 30]; }

  Ref shifts_[4] = {};
  std::vector<uint64_t> words_;
};

size_t Evict(KeyStore* keys, const std::vector<int64_t>& victims) {
  if (victims.empty()) return 0;
  const size_t before = keys->row_count();
  keys->Erase(victims.data(), victims.size());
  keys->Shrink();
  return before - keys->row_count();
}

// Returns make(key, ref) for every marked entry, in no useful order.
template <class Item, class Make>
std::vector<Item> Collect(KeyStore* keys, const Marks& marks, const Make& make, Workers workers) {
  std::vector<Item> items(marks.count());
  if (items.empty()) return items;
  std::atomic<size_t> taken = 0;
  const size_t parts = workers.For(keys->index.size() * kEntryCost).threads();
  workers.ForEach(parts, [&](size_t part) {
    std::array<std::pair<int64_t, Ref>, 64> found;
    size_t count = 0;
    const auto flush = [&] {
      Item* out = &items[0] + taken.fetch_add(count);
      for (size_t i = 0; i < count; ++i) out[i] = make(found[i].first, found[i].second);
      count = 0;
    };
    const auto note = [&](int64_t key, Ref ref) {
      Prefetch(&keys->usage(ref));
      found[count++] = {key, ref};
      if (count == found.size()) flush();
    };
    keys->index.ForEachIf(marks, note, part, parts);
    flush();
  });
  return items;
}

std::vector<int64_t> KeysOf(KeyStore* keys, const Marks& marks, Workers workers) {
  return Collect<int64_t>(
      keys, marks, [](int64_t key, Ref) { return key; }, workers);
}

template <class Test>
std::vector<int64_t> KeysWhere(KeyStore* keys, const Test& test, Workers workers) {
  Marks marks(*keys);
  for (const RowStore* store : {&keys->hot, &keys->cold, &keys->waiting})
    marks.Add(*store, test, workers);
  return KeysOf(keys, marks, workers);
}

// The lowest goes first, and ties go by key.
using Rank = unsigned __int128;

struct Ranking {
  Policy policy;
  int64_t last_step;

  Rank operator()(Usage usage) const {
    const uint64_t trained_now = usage.version() == last_step;
    const uint64_t frequency = policy == Policy::kLfu ? usage.frequency() : 0;
    return Rank{trained_now << 48 | frequency} << 64 | (usage.version() + 1);
  }
};

// Marks at least the `wanted` lowest, and few others. A sample tells where to draw the line.
Marks MarkLowest(const KeyStore& keys, Stores stores, size_t size, size_t wanted, Ranking rank,
                 Workers workers) {
  const size_t stride = size / 4096 + 1;
  std::vector<Rank> sample;
  for (const RowStore* store : stores) {
    for (size_t ref = store->begin(); ref < store->end(); ref += stride) {
      if (!store->usage(ref).vacant()) sample.push_back(rank(store->usage(ref)));
    }
  }
  for (size_t line = 1.2 * wanted / size * sample.size() + 8;; line *= 2) {
    if (line < sample.size()) std::nth_element(sample.begin(), sample.begin() + line, sample.end());
    const Rank limit = line < sample.size() ? sample[line] : ~Rank{0};
    Marks marks(keys);
    for (const RowStore* store : stores) {
      marks.Add(
          *store, [&](Ref, Usage usage) { return rank(usage) <= limit; }, workers);
    }
    if (marks.count() >= wanted) return marks;
  }
}

size_t EvictBeyond(KeyStore* keys, Stores stores, size_t limit, Ranking rank, Workers workers) {
  size_t size = 0;
  for (const RowStore* store : stores) size += store->size();
  if (size <= limit) return 0;
  const size_t excess = size - limit, wanted = excess + limit / 100 * 3 + limit % 100 * 3 / 100;
  const Marks marks = MarkLowest(*keys, stores, size, wanted, rank, workers);

  const auto ranked = [&](int64_t key, Ref ref) { return std::pair(rank(keys->usage(ref)), key); };
  auto candidates = Collect<std::pair<Rank, int64_t>>(keys, marks, ranked, workers);
  std::nth_element(candidates.begin(), candidates.begin() + wanted, candidates.end());
  std::vector<int64_t> victims(wanted);
  for (size_t i = 0; i < wanted; ++i) victims[i] = candidates[i].second;
  return Evict(keys, victims);
}

}  // namespace

size_t EvictStale(KeyStore* keys, int64_t clock, Workers workers) {
  const auto is_untrained = [](Ref, Usage usage) { return usage.version() == kNeverTrained; };
  if (keys->followers.any()) {
    for (const int64_t key : KeysWhere(keys, is_untrained, workers)) keys->Note(key);
  }
  const int64_t oldest = clock - keys->options.eviction.steps_to_live;
  const auto is_stale = [=](Ref ref, Usage& usage) {
    if (is_untrained(ref, usage)) usage.Count(0, clock);
    return usage.version() < oldest;
  };
  return Evict(keys, KeysWhere(keys, is_stale, workers));
}

size_t EvictWeak(KeyStore* keys, Workers workers) {
  const auto is_weak = [keys, values = std::vector<float>(keys->codec.width())](
                           Ref row, Usage) mutable { return keys->IsWeak(row, values.data()); };
  Marks marks(*keys);
  marks.Add(keys->hot, is_weak, workers, kEntryCost + keys->codec.width());
  marks.Add(
      keys->cold, [&](Ref ref, Usage) { return keys->cold.note<Tier::ColdNote>(ref).weak; },
      workers);
  return Evict(keys, KeysOf(keys, marks, workers));
}

size_t EvictExcess(KeyStore* keys, size_t max_rows, int64_t clock, Workers workers) {
  const Ranking rank{keys->options.eviction.policy, clock - 1};
  EvictBeyond(keys, {&keys->waiting}, 4 * max_rows, rank, workers);
  return EvictBeyond(keys, {&keys->hot, &keys->cold}, max_rows, rank, workers);
}

}  // namespace embedvar
