#include "core/index.h"

#include <algorithm>

namespace embedvar {
namespace {

constexpr size_t kSmallShard = 1 << 15;  // below this, speed matters more than bytes
constexpr size_t kLargeShard = 600'000;  // about 12 MB, and a few milliseconds to rebuild
constexpr int kMaxDepth = 14;
constexpr uint16_t kStuck = UINT16_MAX;

uint32_t GroupsFor(size_t keys, uint64_t first_hash) {
  // Shards fill at one rate. Loads that differ a little keep them from all growing in one step.
  const double stagger = (Mix(first_hash) >> 56) / 256.0;
  const double keys_per_group = keys < kSmallShard ? 2 : 3.2 + 0.2 * stagger;
  return static_cast<uint32_t>(keys / keys_per_group) + 1;
}

}  // namespace

inline Ref Index::Group::Match(int64_t key) const {
  Ref ref = kAbsent;
  for (int i = kGroupSize; i-- > 0;) {  // downwards, since a vacancy may hold a stale copy
    Ref candidate = refs[i];
    asm("" : "+r"(candidate));  // loaded in any case, so that the choice needs no branch
    ref = __builtin_expect_with_probability(keys[i] == key, true, 0.5) ? candidate : ref;
  }
  return ref;
}

inline int Index::Group::PositionOf(int64_t key) const {
  unsigned matches = 0;
  for (int i = 0; i < kGroupSize; ++i) matches |= (keys[i] == key) << i;
  return __builtin_ctz(matches);
}

inline Index::Group* Index::Route::Next(const Group* group) const {
  const size_t next = group - groups + 1;
  return groups + (next == group_count ? 0 : next);
}

Index::Shard::Shard(uint64_t first_hash, int depth, size_t room)
    : first_hash(first_hash),
      depth(depth),
      group_count(GroupsFor(room, first_hash)),
      memory(group_count * sizeof(Group)) {}

Index::Index() : secret_(RandomBits() | 1) {
  shards_.emplace_back(0, 0, 0);
  directory_.push_back(shards_[0].route(0));
}

size_t Index::bytes() const {
  size_t bytes = directory_.size() * sizeof(Route);
  for (const Shard& shard : shards_) bytes += shard.memory.size();
  return bytes;
}

Ref Index::Find(int64_t key) const {
  const uint64_t hash = HashOf(key);
  const Route& route = RouteOf(hash);
  const Group* group = HomeOf(hash, route);
  // After many removals every group of a small shard may have been passed.
  for (uint32_t left = route.group_count; left > 0; --left, group = route.Next(group)) {
    const Ref ref = group->Match(key);
    if (ref != kAbsent || group->passed == 0) return ref;
  }
  return kAbsent;
}

void Index::Find(const int64_t* keys, size_t count, Ref* refs) const {
  constexpr size_t kBlock = 512, kAhead = 32;
  Vectorized([&, keys, count, refs] {
    const Group* homes[kAhead];  // a ring
    const auto announce = [&](size_t i) {
      const uint64_t hash = HashOf(keys[i]);
      Prefetch(homes[i % kAhead] = HomeOf(hash, RouteOf(hash)));
    };
    for (size_t i = 0; i < std::min(kAhead, count); ++i) announce(i);
    for (size_t i = 0; i < count;) {
      // Keys beyond their home group wait for a second pass, while their next line is fetched.
      size_t displaced[kBlock], waiting = 0;
      for (const size_t end = std::min(i + kBlock, count); i < end; ++i) {
        const Group* home = homes[i % kAhead];
        if (i + kAhead < count) announce(i + kAhead);
        const Ref ref = refs[i] = home->Match(keys[i]);
        const bool further = (ref == kAbsent) & (home->passed != 0);
        Prefetch(home + further);
        displaced[waiting] = i;
        waiting += further;
      }
      for (size_t k = 0; k < waiting; ++k) refs[displaced[k]] = Find(keys[displaced[k]]);
    }
  });
}

inline void Index::Put(int64_t key, Ref ref, uint64_t hash, const Route& route) const {
  Group* group = HomeOf(hash, route);
  for (; group->size == kGroupSize; group = route.Next(group)) {
    group->passed += group->passed != kStuck;
  }
  group->keys[group->size] = key;
  group->refs[group->size++] = ref;
}

void Index::Insert(int64_t key, Ref ref) noexcept {
  const uint64_t hash = HashOf(key);
  const Route& route = RouteOf(hash);
  Put(key, ref, hash, route);
  ++shards_[route.shard].size;
  ++size_;
}

void Index::Replace(int64_t key, Ref ref) noexcept {
  const uint64_t hash = HashOf(key);
  const Route& route = RouteOf(hash);
  Group* group = HomeOf(hash, route);
  while (group->Match(key) == kAbsent) group = route.Next(group);
  group->refs[group->PositionOf(key)] = ref;
}

Ref Index::Erase(int64_t key) noexcept {
  const Ref ref = Find(key);
  if (ref == kAbsent) return ref;
  const uint64_t hash = HashOf(key);
  const Route& route = RouteOf(hash);
  Group* group = HomeOf(hash, route);
  for (; group->Match(key) == kAbsent; group = route.Next(group)) {
    group->passed -= group->passed != kStuck;
  }
  const int last = --group->size;
  const int position = group->PositionOf(key);
  group->keys[position] = group->keys[last];
  group->refs[position] = group->refs[last];
  group->refs[last] = kAbsent;
  --shards_[route.shard].size;
  --size_;
  return ref;
}

void Index::Reserve(const int64_t* keys, size_t count) {
  for (bool split = count > 0; split;) {
    split = false;
    std::vector<size_t> incoming(shards_.size());
    if (depth_ == 0) {
      incoming[0] = count;
    } else {
      for (size_t i = 0; i < count; ++i) ++incoming[RouteOf(HashOf(keys[i])).shard];
    }
    for (uint32_t number = 0; number < incoming.size(); ++number) {
      const Shard& shard = shards_[number];
      const size_t needed = shard.size + incoming[number];
      if (needed <= shard.limit()) continue;
      if (needed > kLargeShard && shard.depth < kMaxDepth) {
        Split(number, incoming[number]);
        split = true;
      } else {
        Rebuild(number, needed);
      }
    }
  }
}

void Index::Shrink() {
  for (uint32_t number = 0; number < shards_.size(); ++number) {
    const Shard& shard = shards_[number];
    if (shard.size + kGroupSize < shard.limit() / 3) Rebuild(number, shard.size);
  }
}

// Homes keep their order at any size, so this reads and writes memory in sequence.
void Index::Rebuild(uint32_t number, size_t room) {
  Shard& old = shards_[number];
  Shard fresh(old.first_hash, old.depth, room);
  const Route route = fresh.route(number);
  old.ForEach([&](int64_t key, Ref ref) { Put(key, ref, HashOf(key), route); });
  fresh.size = old.size;
  old = std::move(fresh);
  Publish(number);
}

void Index::Split(uint32_t number, size_t incoming) {
  if (shards_.size() == shards_.capacity()) shards_.reserve(2 * shards_.size());
  Shard& old = shards_[number];
  if (old.depth == depth_) {
    std::vector<Route> wider(2 * directory_.size());
    for (size_t i = 0; i < wider.size(); ++i) wider[i] = directory_[i / 2];
    directory_.swap(wider);
    ++depth_;
  }
  const int shift = 63 - old.depth;
  size_t upper = 0;
  old.ForEach([&](int64_t key, Ref) { upper += HashOf(key) >> shift & 1; });
  const size_t extra = incoming < kLargeShard ? incoming / 2 : 0;  // or else they split again
  Shard halves[] = {{old.first_hash, old.depth + 1, old.size - upper + extra},
                    {old.first_hash | uint64_t{1} << shift, old.depth + 1, upper + extra}};
  const Route routes[] = {halves[0].route(0), halves[1].route(0)};
  old.ForEach([&](int64_t key, Ref ref) {
    const uint64_t hash = HashOf(key);
    Put(key, ref, hash, routes[hash >> shift & 1]);
  });
  halves[0].size = old.size - upper;
  halves[1].size = upper;
  old = std::move(halves[0]);
  shards_.push_back(std::move(halves[1]));
  Publish(number);
  Publish(shards_.size() - 1);
}

void Index::Publish(uint32_t number) {
  const Shard& shard = shards_[number];
  const auto first = directory_.begin() + (&RouteOf(shard.first_hash) - directory_.data());
  std::fill_n(first, size_t{1} << (depth_ - shard.depth), shard.route(number));
}

uint64_t Index::Scan(uint64_t first, uint64_t last, size_t limit,
                     std::vector<int64_t>* keys) const {
  const Shard& shard = shards_[RouteOf(first).shard];
  last = std::min(last, shard.last_hash());
  if (shard.size > limit) {  // aim a little under the limit, as if hashes were even
    const double span = static_cast<double>(kLastHash >> shard.depth) * 0.95 * limit / shard.size;
    last = first + std::min(last - first, static_cast<uint64_t>(span));
  }
  const size_t start = keys->size();
  shard.ForEachPlace([&](int64_t key, Ref ref) {
    if ((HashOf(key) - first <= last - first) && ref != kAbsent) keys->push_back(key);
  });
  if (keys->size() - start <= limit) return last;
  const auto kept = keys->begin() + start + limit;
  std::nth_element(keys->begin() + start, kept - 1, keys->end(),
                   [](int64_t a, int64_t b) { return HashOf(a) < HashOf(b); });
  keys->erase(kept, keys->end());
  return HashOf(keys->back());
}

}  // namespace embedvar
