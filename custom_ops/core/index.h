// A hash map from any int64 key to a 32-bit reference.
//
// Layout. A group is one cache line with up to five entries. A key starts at its home group and
// takes the first one with room; each group counts the keys that passed it, so a search stops at a
// count of zero and removal needs no tombstones. No key value is reserved.
//
// Growth. The top bits of the key hash choose a shard through a directory. A shard is rebuilt on
// its own when it is 80% full, to about 65%, and splits in two when it is large, so that a pause is
// bounded whatever the size of the table. A large index costs 16 to 20 bytes a key.
//
// Hostile keys. The home group comes from the hash times a secret of this index. Chosen ids cannot
// pile up, nor can ids that arrive in the order of another index.
//
// Not thread-safe: const methods may run together, the others need the index to themselves.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/buffer.h"
#include "core/hash.h"
#include "core/simd.h"

namespace embedvar {

using Ref = uint32_t;
constexpr Ref kAbsent = 0;

class Index {
 public:
  Index();

  size_t size() const { return size_; }
  size_t bytes() const;

  void Find(const int64_t* keys, size_t count, Ref* refs) const;
  std::vector<Ref> Find(const int64_t* keys, size_t count) const {
    std::vector<Ref> refs(count);
    Find(keys, count, refs.data());
    return refs;
  }
  Ref Find(int64_t key) const;

  // Calls visit(i) for each i below `count`, having prefetched the entry of key_of(i).
  template <class KeyOf, class Visit>
  void ForKeys(size_t count, const KeyOf& key_of, const Visit& visit) const {
    constexpr size_t kAhead = 12;
    for (size_t i = 0; i < std::min(kAhead, count); ++i) PrefetchHome(key_of(i));
    for (size_t i = 0; i < count; ++i) {
      if (i + kAhead < count) PrefetchHome(key_of(i + kAhead));
      visit(i);
    }
  }

  // Makes room, so that Insert cannot fail for these keys.
  void Reserve(const int64_t* keys, size_t count);
  // The key must be absent and reserved.
  void Insert(int64_t key, Ref ref) noexcept;
  // The key must be present.
  void Replace(int64_t key, Ref ref) noexcept;
  // Returns the reference that the key had, or kAbsent.
  Ref Erase(int64_t key) noexcept;
  // Gives back the memory of shards that are mostly empty.
  void Shrink();

  // Appends up to `limit` keys, those with the lowest hashes from `first` to `last`. Returns the
  // last hash of the range that they cover: the index has no other key in it.
  uint64_t Scan(uint64_t first, uint64_t last, size_t limit, std::vector<int64_t>* keys) const;

  // Calls visit(key, ref) for every entry whose reference passes the test, which kAbsent must fail.
  // It may change the reference. Threads can divide the entries as `part` of `parts`.
  template <class Test, class Visit>
  void ForEachIf(const Test& test, const Visit& visit, size_t part = 0, size_t parts = 1) {
    const auto select = [&](int64_t key, Ref& ref) {
      if (test(ref)) visit(key, ref);
    };
    for (Shard& shard : shards_) shard.ForEachPlace(select, part, parts);
  }

 private:
  static constexpr int kGroupSize = 5;

  struct alignas(kCacheLine) Group {
    int64_t keys[kGroupSize];
    Ref refs[kGroupSize];  // kAbsent from `size` on
    uint16_t size;
    uint16_t passed;  // sticks at its maximum

    Ref Match(int64_t key) const;
    int PositionOf(int64_t key) const;  // which must be here
  };
  static_assert(sizeof(Group) == kCacheLine);

  struct Route {
    Group* groups;
    uint32_t group_count;
    uint32_t shard;

    Group* Next(const Group* group) const;
  };

  struct Shard {
    Shard(uint64_t first_hash, int depth, size_t room);

    template <class Visit>
    void ForEach(const Visit& visit) const {
      for (Group *group = memory.as<Group>(), *end = group + group_count; group != end; ++group) {
        for (int i = 0; i < group->size; ++i) visit(group->keys[i], group->refs[i]);
      }
    }
    // Vacancies too, which saves a branch that cannot be predicted.
    template <class Visit>
    void ForEachPlace(const Visit& visit, size_t part = 0, size_t parts = 1) const {
      Group* const end = memory.as<Group>() + group_count * (part + 1) / parts;
      for (Group* group = memory.as<Group>() + group_count * part / parts; group != end; ++group) {
        for (int i = 0; i < kGroupSize; ++i) visit(group->keys[i], group->refs[i]);
      }
    }
    Route route(uint32_t number) const { return {memory.as<Group>(), group_count, number}; }
    uint64_t last_hash() const { return first_hash | kLastHash >> depth; }
    size_t limit() const { return size_t{group_count} * (kGroupSize - 1); }

    uint64_t first_hash;
    int depth;  // the leading hash bits that its keys share
    uint32_t group_count;
    size_t size = 0;
    Buffer memory;
  };

  const Route& RouteOf(uint64_t hash) const { return directory_[hash >> 32 >> (32 - depth_)]; }
  Group* HomeOf(uint64_t hash, const Route& route) const {
    return route.groups + ((hash * secret_ >> 32) * route.group_count >> 32);
  }
  void PrefetchHome(int64_t key) const { Prefetch(HomeOf(HashOf(key), RouteOf(HashOf(key)))); }
  void Put(int64_t key, Ref ref, uint64_t hash, const Route& route) const;
  void Rebuild(uint32_t number, size_t room);
  void Split(uint32_t number, size_t incoming);
  void Publish(uint32_t number);

  uint64_t secret_;
  int depth_ = 0;
  size_t size_ = 0;
  std::vector<Shard> shards_;
  std::vector<Route> directory_;  // 2^depth_ entries
};

}  // namespace embedvar
