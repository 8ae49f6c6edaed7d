// What the tests share: a thread pool, awkward keys, and whole steps on one table.
#pragma once

#include <gtest/gtest.h>

#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "core/error.h"
#include "core/optimizer.h"
#include "core/restorer.h"
#include "core/table.h"
#include "core/workers.h"

namespace embedvar::testing {

using Keys = std::vector<int64_t>;
using Floats = std::vector<float>;
using Random = std::mt19937_64;

// A new thread for every piece of work, so that the sanitizer sees many interleavings.
class Threads : public Workers::Pool {
 public:
  ~Threads() override;
  void Schedule(std::function<void()> work) override;

 private:
  std::mutex mutex_;
  std::vector<std::thread> threads_;
};

// The key with this hash.
int64_t Unmix(uint64_t hash);
// The extremes, small numbers, multiples of 2^32, and keys whose hashes share their top or bottom.
Keys HostileKeys(size_t count);
Keys Draw(const Keys& pool, size_t count, Random* random);

Origin RandomOrigin(size_t width, uint64_t seed = 1);
// A fresh folder, which must be empty again when this object goes.
struct TempFolder {
  TempFolder();
  ~TempFolder();
  std::string path;
};
Storage Tiered(const TempFolder& folder, size_t dram_bytes);
Optimizer Adagrad(float rate = 0.5f);
uint32_t PlainChecksum(const char* data, size_t size);

Floats Read(const Table& table, const Keys& keys, Workers workers = {});
Floats PacketOf(const Keys& keys, const Floats& gradients, size_t width, Workers workers = {});
void Train(Table* table, const Keys& keys, const Floats& gradients,
           const Optimizer& optimizer = Adagrad(), Workers workers = {});

// All that a table holds for one key. A waiting key has no values or slots.
struct Entry {
  Floats values, slots;
  int64_t frequency = 0, version = kNeverTrained;

  bool operator==(const Entry& other) const;
};
using Contents = std::map<int64_t, Entry>;

std::vector<std::string> Frames(const Table& table, size_t max_bytes = 1 << 16);
void Restore(Table* table, const std::vector<std::string>& frames);
Contents ContentsOf(const Table& table);

}  // namespace embedvar::testing
