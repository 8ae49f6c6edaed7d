#include "tests/support.h"

#include <unistd.h>

#include <tuple>

#include "core/gradient.h"
#include "core/lookup.h"
#include "core/update.h"

namespace embedvar::testing {
namespace {

Feature FeatureOf(const Keys& keys) {
  Feature feature;
  feature.ids = keys.data();
  feature.bag_count = keys.size();
  return feature;
}

}  // namespace

Threads::~Threads() {
  for (;;) {  // a thread may start others
    std::vector<std::thread> started;
    {
      const std::lock_guard lock(mutex_);
      started.swap(threads_);
    }
    if (started.empty()) return;
    for (std::thread& thread : started) thread.join();
  }
}

void Threads::Schedule(std::function<void()> work) {
  const std::lock_guard lock(mutex_);
  threads_.emplace_back(std::move(work));
}

int64_t Unmix(uint64_t x) {
  x = (x ^ x >> 31 ^ x >> 62) * 0x319642B2D24D8EC3u;
  x = (x ^ x >> 27 ^ x >> 54) * 0x96DE1B173F119089u;
  return x ^ x >> 30 ^ x >> 60;
}

Keys HostileKeys(size_t count) {
  Keys keys = {INT64_MIN, INT64_MAX, 0, -1, -2};
  for (uint64_t i = 1; keys.size() < count; ++i) {
    keys.insert(keys.end(), {int64_t(i), int64_t(i << 32), Unmix(i), Unmix(~i), Unmix(i << 40)});
  }
  keys.resize(count);
  return keys;
}

Keys Draw(const Keys& pool, size_t count, Random* random) {
  Keys keys(count);
  for (int64_t& key : keys) key = pool[(*random)() % pool.size()];
  return keys;
}

Origin RandomOrigin(size_t width, uint64_t seed) {
  Origin origin{width, seed, false, Floats(InitialRows::kSampleRows * width)};
  Random random(seed);
  for (float& value : origin.sample) value = std::uniform_real_distribution<float>(-1, 1)(random);
  return origin;
}

TempFolder::TempFolder() : path(::testing::TempDir() + "embedvar-XXXXXX") {
  EXPECT_NE(mkdtemp(path.data()), nullptr);
}

TempFolder::~TempFolder() { EXPECT_EQ(rmdir(path.c_str()), 0) << path; }

Storage Tiered(const TempFolder& folder, size_t dram_bytes) {
  return {folder.path, "", dram_bytes, Policy::kLfu, false, PlainChecksum};
}

Optimizer Adagrad(float rate) {
  return {"Adagrad", 1, {{"initial_accumulator_value", 0.25}, {"epsilon", 0}}, rate, 0};
}

uint32_t PlainChecksum(const char* data, size_t size) {
  return std::hash<std::string_view>()({data, size});
}

Floats Read(const Table& table, const Keys& keys, Workers workers) {
  Floats rows(keys.size() * table.width());
  Lookup({&table}, {FeatureOf(keys)}, {{{rows.data(), table.width()}}}, workers);
  return rows;
}

Floats PacketOf(const Keys& keys, const Floats& gradients, size_t width, Workers workers) {
  const Feature feature = FeatureOf(keys);
  const std::vector<Upstream> lookups = {{&feature, {gradients.data(), width}, nullptr}};
  std::vector<PacketRequest> requests = {{&lookups, width, true}};
  Floats packet;
  const auto allocate = [&](size_t, size_t rows) {
    packet.resize(rows * kPacketWidth);
    return packet.data();
  };
  MakePackets(&requests, allocate, workers);
  return packet;
}

void Train(Table* table, const Keys& keys, const Floats& gradients, const Optimizer& optimizer,
           Workers workers) {
  const Floats packet = PacketOf(keys, gradients, table->width(), workers);
  std::vector<TableStep> steps = {{table, packet.data(), packet.size() / kPacketWidth}};
  ApplyStep(optimizer, &steps, workers);
}

bool Entry::operator==(const Entry& other) const {
  return std::tie(values, slots, frequency, version) ==
         std::tie(other.values, other.slots, other.frequency, other.version);
}

std::vector<std::string> Frames(const Table& table, size_t max_bytes) {
  std::vector<std::string> frames;
  for (Cursor cursor = {}; !cursor.finished;) {
    frames.push_back(ReadFrame(table, {max_bytes}, PlainChecksum, &cursor));
  }
  return frames;
}

void Restore(Table* table, const std::vector<std::string>& frames) {
  Restorer restorer(table);
  for (const std::string& frame : frames) restorer.Take(Frame(frame, PlainChecksum));
  restorer.Finish();
}

Contents ContentsOf(const Table& table) {
  Contents contents;
  for (const std::string& bytes : Frames(table)) {
    const Frame frame(bytes, PlainChecksum);
    const Rows& rows = frame.rows;
    const size_t width = frame.width, slot_width = TotalWidth(frame.progress.slots);
    for (size_t i = 0; i < rows.count + rows.waiting; ++i) {
      Entry entry{{}, {}, rows.frequencies[i], rows.versions[i]};
      if (i < rows.count) {
        entry.values.assign(rows.values + i * width, rows.values + (i + 1) * width);
        entry.slots.assign(rows.slots + i * slot_width, rows.slots + (i + 1) * slot_width);
      }
      EXPECT_TRUE(contents.emplace(rows.keys[i], entry).second) << "twice: " << rows.keys[i];
    }
  }
  return contents;
}

}  // namespace embedvar::testing
