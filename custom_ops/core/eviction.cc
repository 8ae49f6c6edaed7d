#include "core/eviction.h"

#include <algorithm>
#include <vector>

#include "core/tier.h"

namespace embedvar {
namespace {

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

  // Marks those of a store's entries that pass the test.
  template <class Test>
  void Add(const RowStore& store, const Test& test) {
    const Ref base = store.begin() - 1, end = store.end();
    uint64_t* word = &words_[Bit(base) / 64];
    for (size_t first = base; first < end; first += 64) {
      uint64_t bits = 0;
      for (size_t ref = first + (first == base); ref < std::min<size_t>(first + 64, end); ++ref) {
        Usage& usage = store.usage(ref);
        bits |= uint64_t{!usage.vacant() && test(ref, usage)} << ref % 64;
      }
      count_ += __builtin_popcountll(bits);
      *word++ = bits;
    }
  }

  size_t count() const { return count_; }
  bool operator()(Ref ref) const { return words_[Bit(ref) / 64] >> ref % 64 & 1; }

 private:
  Ref Bit(Ref ref) const { return ref + shifts_[ref >> 30]; }

  Ref shifts_[4] = {};
  std::vector<uint64_t> words_;
  size_t count_ = 0;
};

size_t Evict(KeyStore* keys, const std::vector<int64_t>& victims) {
  const size_t before = keys->row_count();
  keys->Erase(victims.data(), victims.size());
  keys->Shrink();
  return before - keys->row_count();
}

size_t EvictMarked(KeyStore* keys, const Marks& marks) {
  if (marks.count() == 0) return 0;
  std::vector<int64_t> victims;
  victims.reserve(marks.count());
  keys->index.ForEachIf(marks, [&](int64_t key, Ref) { victims.push_back(key); });
  return Evict(keys, victims);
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
Marks MarkLowest(const KeyStore& keys, Stores stores, size_t size, size_t wanted, Ranking rank) {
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
      marks.Add(*store, [&](Ref, Usage usage) { return rank(usage) <= limit; });
    }
    if (marks.count() >= wanted) return marks;
  }
}

size_t EvictBeyond(KeyStore* keys, Stores stores, size_t limit, Ranking rank) {
  size_t size = 0;
  for (const RowStore* store : stores) size += store->size();
  if (size <= limit) return 0;
  const size_t excess = size - limit, wanted = excess + limit / 100 * 3 + limit % 100 * 3 / 100;
  const Marks marks = MarkLowest(*keys, stores, size, wanted, rank);

  std::vector<std::pair<Rank, int64_t>> candidates;
  candidates.reserve(marks.count());
  keys->index.ForEachIf(marks, [&](int64_t key, Ref ref) { candidates.push_back({ref, key}); });
  for (auto& candidate : candidates) candidate.first = rank(keys->usage(candidate.first));
  std::nth_element(candidates.begin(), candidates.begin() + wanted, candidates.end());
  std::vector<int64_t> victims(wanted);
  for (size_t i = 0; i < wanted; ++i) victims[i] = candidates[i].second;
  return Evict(keys, victims);
}

}  // namespace

size_t EvictStale(KeyStore* keys, int64_t clock) {
  const int64_t oldest = clock - keys->options.eviction.steps_to_live;
  Marks marks(*keys);
  for (const RowStore* store : {&keys->hot, &keys->cold, &keys->waiting}) {
    marks.Add(*store, [&](Ref, Usage& usage) {
      if (usage.version() == kNeverTrained) usage.Count(0, clock);
      return usage.version() < oldest;
    });
  }
  return EvictMarked(keys, marks);
}

size_t EvictWeak(KeyStore* keys) {
  const Scratch<float> values(keys->codec.width());
  Marks marks(*keys);
  marks.Add(keys->hot, [&](Ref row, Usage) { return keys->IsWeak(row, values.data()); });
  marks.Add(keys->cold, [&](Ref ref, Usage) { return keys->cold.note<Tier::ColdNote>(ref).weak; });
  return EvictMarked(keys, marks);
}

size_t EvictExcess(KeyStore* keys, int64_t clock) {
  const Eviction& rules = keys->options.eviction;
  const Ranking rank{rules.policy, clock - 1};
  EvictBeyond(keys, {&keys->waiting}, 4 * rules.max_rows, rank);
  return EvictBeyond(keys, {&keys->hot, &keys->cold}, rules.max_rows, rank);
}

}  // namespace embedvar
