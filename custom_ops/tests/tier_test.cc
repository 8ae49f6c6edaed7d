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

}  // namespace
}  // namespace embedvar::testing
