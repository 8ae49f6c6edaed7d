#include <atomic>
#include <cmath>

#include "tests/support.h"

namespace embedvar::testing {
namespace {

// A table under Adagrad, written the obvious way.
class PlainTable {
 public:
  explicit PlainTable(Origin origin) : origin_(std::move(origin)), width_(origin_.width) {}

  Floats Read(const Keys& keys) const {
    Floats rows;
    for (int64_t key : keys) {
      const Floats row = contents.count(key) ? contents.at(key).values : Fresh(key).values;
      rows.insert(rows.end(), row.begin(), row.end());
    }
    return rows;
  }

  void Train(const Keys& keys, const Floats& gradients) {
    std::map<int64_t, Entry> sums;
    for (size_t i = 0; i < keys.size(); ++i) {
      Entry& sum = sums[keys[i]];
      sum.values.resize(width_);
      for (size_t j = 0; j < width_; ++j) sum.values[j] += gradients[i * width_ + j];
      ++sum.frequency;
    }
    for (const auto& [key, sum] : sums) {
      Entry& entry = contents.emplace(key, Fresh(key)).first->second;
      for (size_t j = 0; j < width_; ++j) {
        entry.slots[j] += sum.values[j] * sum.values[j];
        entry.values[j] -= 0.5f * sum.values[j] / std::sqrt(entry.slots[j]);
      }
      entry.frequency += sum.frequency;
      entry.version = clock_;
    }
    ++clock_;
  }

  void Insert(const Keys& keys, const Floats& rows) {
    for (size_t i = 0; i < keys.size(); ++i) {
      contents.emplace(keys[i], Fresh(keys[i]))
          .first->second.values.assign(&rows[i * width_], &rows[i * width_] + width_);
    }
  }

  Contents contents;

 private:
  Entry Fresh(int64_t key) const {
    Entry entry{Floats(width_), Floats(width_, 0.25f)};
    origin_.initial_rows().Fill(key, entry.values.data());
    return entry;
  }

  Origin origin_;
  size_t width_;
  int64_t clock_ = 0;
};

// Small integers, whose products and sums are exact however the compiler fuses them.
Floats RandomFloats(size_t count, Random* random) {
  Floats values(count);
  for (float& value : values) value = static_cast<int>((*random)() % 9) - 4;
  return values;
}

// Runs each test in memory, with few rows in memory, and with those mapped from a file.
class TableTest : public ::testing::TestWithParam<int> {
 protected:
  Options MakeOptions(size_t dram_bytes = 5000) const {
    Options options;
    if (GetParam() > 0) options.storage = Tiered(folder_, dram_bytes);
    if (GetParam() > 1) options.storage.mmap_path = folder_.path;
    return options;
  }

  TempFolder folder_;
};
INSTANTIATE_TEST_SUITE_P(Storages, TableTest, ::testing::Range(0, 3));

TEST_P(TableTest, EqualsAPlainMapUnderRandomOperations) {
  for (size_t width : {1, 7, 16, 20, 67}) {
    Random random(width);
    const Keys pool = HostileKeys(900);
    Table table("table", RandomOrigin(width), MakeOptions());
    PlainTable plain(RandomOrigin(width));
    Train(&table, {}, {});
    plain.Train({}, {});
    for (int round = 0; round < 300; ++round) {
      const Keys keys = Draw(pool, random() % (round % 10 ? 40 : 1500), &random);
      const Floats floats = RandomFloats(keys.size() * width, &random);
      ASSERT_EQ(Read(table, keys), plain.Read(keys));
      const int choice = random() % 100;
      if (choice < 55) {
        Train(&table, keys, floats);
        plain.Train(keys, floats);
      } else if (choice < 70) {
        table.Insert(keys.data(), keys.size(), floats.data());
        plain.Insert(keys, floats);
      } else if (choice < 94) {
        table.Remove(keys.data(), keys.size());
        for (int64_t key : keys) plain.contents.erase(key);
      } else if (choice < 99) {
        Restore(&table, Frames(table, 2000));
      } else {
        table.Clear();
        plain.contents.clear();
      }
      ASSERT_EQ(table.size(), plain.contents.size());
      ASSERT_TRUE(round % 10 || ContentsOf(table) == plain.contents) << width << " " << round;
    }
  }
}

TEST_P(TableTest, TheNumberOfThreadsChangesNoBit) {
  std::vector<Contents> results;
  for (size_t count : {1, 2, 7}) {
    Threads threads;
    const Workers workers(&threads, count);
    Random random(1);
    Options options = MakeOptions(count << 20);
    options.row_type = RowType::kFloat16;
    options.admission = {2, 0.5f, GetParam() == 1 ? 1u : 0u, 1};
    options.eviction = {3, 2, 2.5f, 3, 40'000, Policy::kLfu};
    Table table("table", RandomOrigin(24), options);
    for (int step = 0; step < 6; ++step) {
      const Keys keys = Draw(HostileKeys(200'000), 80'000, &random);
      Train(&table, keys, Read(table, keys, workers), Adagrad(), workers);
    }
    results.push_back(ContentsOf(table));
    EXPECT_GT(table.size(), 38'000u);
    EXPECT_LE(table.size(), 40'000u);
  }
  EXPECT_TRUE(results[0] == results[1] && results[0] == results[2]);
}

TEST_P(TableTest, ConcurrentStepsLoseNoUpdateAndReadersSeeWholeRows) {
  constexpr size_t kWidth = 40, kTrainers = 3, kSteps = 60;
  Table table("table", {kWidth, 0, true, Floats(kWidth)}, MakeOptions());
  const Optimizer sgd{"SGD", 1, {{"momentum", 0}}, 1, 0};
  const Keys shared = HostileKeys(50);
  std::atomic<size_t> running = kTrainers;
  {
    Threads threads;
    for (size_t trainer = 0; trainer < kTrainers; ++trainer) {
      threads.Schedule([&, trainer] {
        for (size_t step = 0; step < kSteps; ++step) {
          Keys own(100);
          std::iota(own.begin(), own.end(), 1000 + (trainer * kSteps + step) * own.size());
          Train(&table, shared, Floats(shared.size() * kWidth, -1), sgd);
          Train(&table, own, Floats(own.size() * kWidth, -1), sgd);
          if (step % 4 != 0) table.Remove(own.data(), own.size());
        }
        --running;
      });
    }
    while (running > 0) {
      const Floats rows = Read(table, shared);
      for (size_t i = 0; i < rows.size(); ++i) ASSERT_EQ(rows[i], rows[i / kWidth * kWidth]);
      for (const auto& [key, entry] : ContentsOf(table)) {
        ASSERT_EQ(entry.values, Floats(kWidth, entry.frequency));
      }
    }
  }
  EXPECT_EQ(Read(table, shared), Floats(shared.size() * kWidth, kTrainers * kSteps));
  EXPECT_EQ(table.size(), shared.size() + kTrainers * kSteps / 4 * 100);
}

}  // namespace
}  // namespace embedvar::testing
