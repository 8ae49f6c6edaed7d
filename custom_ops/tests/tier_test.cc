#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <numeric>

#include "tests/support.h"

namespace embedvar::testing {
namespace {

namespace fs = std::filesystem;

constexpr size_t kWidth = 16, kRowBytes = 2 * kWidth * sizeof(float);

class TierTest : public ::testing::Test {
 protected:
  TierTest() : keys_(20'000) {
    std::iota(keys_.begin(), keys_.end(), 0);
    Step(keys_);
  }

  void Step(const Keys& keys) { Train(&table_, keys, Floats(keys.size() * kWidth, 1)); }

  std::map<fs::path, std::string> Segments() const {
    std::map<fs::path, std::string> files;
    for (const auto& entry : fs::recursive_directory_iterator(folder_.path)) {
      if (entry.path().extension() != ".segment") continue;
      std::string& bytes = files[entry.path()] = std::string(entry.file_size(), 0);
      std::ifstream(entry.path()).read(bytes.data(), bytes.size());
    }
    return files;
  }

  TempFolder folder_;
  Table table_{"table", RandomOrigin(kWidth), {{}, {}, {}, Tiered(folder_, 100'000)}};
  Keys keys_;
  Random random_{1};
};

TEST_F(TierTest, FilesOnlyGrowAtTheirEndAndStayWithinTwiceTheRows) {
  auto before = Segments();
  for (int step = 0; step < 100; ++step) {
    Step(Draw(keys_, 1500, &random_));
    auto after = Segments();
    size_t bytes = 0;
    for (const auto& [path, contents] : after) {
      ASSERT_EQ(contents.rfind(before[path], 0), 0u);
      ASSERT_FALSE(contents.empty());
      bytes += contents.size();
    }
    ASSERT_LE(bytes, 2 * keys_.size() * kRowBytes);
    before = std::move(after);
  }
  for (int step = 0; step < 100; ++step) Step({});
  before = Segments();
  for (int step = 0; step < 100; ++step) Step({});
  EXPECT_TRUE(Segments() == before);
}

TEST_F(TierTest, CompactionReportsARecordThatLostItsKey) {
  const auto [path, bytes] = *Segments().begin();
  int64_t damaged;
  std::memcpy(&damaged, bytes.data(), sizeof(damaged));
  std::fstream(path).write("damaged!", 8);
  keys_.erase(keys_.begin() + damaged);
  try {
    for (int step = 0; step < 200; ++step) Step(Draw(keys_, 1500, &random_));
    FAIL();
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find(path), std::string::npos) << error.what();
  }
  table_.Remove(&damaged, 1);
  Step(keys_);
}

TEST(ForkTest, AChildCanReadButLeavesItsParentsRowsAlone) {
  const TempFolder folder;
  Options options{{}, {}, {}, Tiered(folder, 2000)};
  options.storage.mmap_path = folder.path;
  auto table = std::make_unique<Table>("table", RandomOrigin(kWidth), options);
  const Keys keys = HostileKeys(500);
  Train(table.get(), keys, Read(*table, keys));
  const Contents before = ContentsOf(*table);
  if (fork() == 0) {
    for (int64_t key : keys) EXPECT_EQ(Read(*table, {key}), before.at(key).values);
    EXPECT_THROW(Train(table.get(), keys, Read(*table, keys)), Error);
    EXPECT_THROW(table->Remove(keys.data(), keys.size()), Error);
    table.reset();
    _exit(HasFailure());
  }
  int status = -1;
  wait(&status);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(ContentsOf(*table) == before);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path), {}), 1);
}

}  // namespace
}  // namespace embedvar::testing
