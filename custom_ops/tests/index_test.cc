#include "core/index.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "tests/support.h"

namespace embedvar::testing {
namespace {

void Add(Index* index, const Keys& keys, Ref first) {
  index->Reserve(keys.data(), keys.size());
  for (int64_t key : keys) index->Insert(key, first++);
}

Keys ScanAll(const Index& index, size_t limit) {
  Keys all;
  for (uint64_t first = 0;;) {
    Keys keys;
    const uint64_t last = index.Scan(first, kLastHash, limit, &keys);
    EXPECT_LE(keys.size(), limit);
    for (int64_t key : keys) EXPECT_TRUE(first <= HashOf(key) && HashOf(key) <= last);
    all.insert(all.end(), keys.begin(), keys.end());
    if (last == kLastHash) break;
    first = last + 1;
  }
  std::sort(all.begin(), all.end());
  return all;
}

TEST(IndexTest, TheHostileKeysHaveTheHashesTheyAimFor) {
  for (uint64_t hash : {uint64_t{1}, uint64_t{1} << 40, kLastHash}) {
    EXPECT_EQ(HashOf(Unmix(hash)), hash);
  }
}

TEST(IndexTest, EqualsAPlainMapUnderRandomOperations) {
  for (size_t pool_size : {7, 60, 3000}) {
    Random random(pool_size);
    const Keys pool = HostileKeys(pool_size);
    Index index;
    std::unordered_map<int64_t, Ref> plain;
    for (Ref round = 1; round < 20'000; ++round) {
      const int64_t key = Draw(pool, 1, &random)[0];
      const bool filling = round / 4000 % 2 == 0;
      if (random() % 10 < (filling ? 2 : 9)) {
        ASSERT_EQ(index.Erase(key), plain.count(key) ? plain[key] : kAbsent);
        plain.erase(key);
        index.Shrink();
      } else if (plain.emplace(key, round).second) {
        Add(&index, {key}, round);
      }
      if (round % 200 != 0) continue;
      std::vector<Ref> refs(pool_size);
      index.Find(pool.data(), pool_size, refs.data());
      for (size_t i = 0; i < pool_size; ++i) {
        ASSERT_EQ(refs[i], plain.count(pool[i]) ? plain[pool[i]] : kAbsent);
      }
      ASSERT_EQ(index.size(), plain.size());
      ASSERT_EQ(ScanAll(index, 50).size(), plain.size());
    }
  }
}

TEST(IndexTest, KeepsEveryKeyThroughSplitsOfUnevenShards) {
  Keys keys = HostileKeys(1'500'000);
  Index index;
  for (size_t done = 0; done < keys.size(); done += 250'000) {
    Add(&index, Keys(keys.begin() + done, keys.begin() + done + 250'000), done + 1);
  }
  std::vector<Ref> refs(keys.size()), expected(keys.size());
  index.Find(keys.data(), keys.size(), refs.data());
  std::iota(expected.begin(), expected.end(), 1);
  EXPECT_TRUE(refs == expected);
  EXPECT_LT(index.bytes(), 24 * keys.size());
  std::sort(keys.begin(), keys.end());
  EXPECT_TRUE(ScanAll(index, 400'000) == keys);
}

}  // namespace
}  // namespace embedvar::testing
