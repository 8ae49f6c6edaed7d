// How a table admits, evicts and stores keys. None of this is saved with its rows.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "core/checksum.h"

namespace embedvar {

// kInt8 has a scale for each row, and is never trained.
enum class RowType { kFloat32, kFloat16, kBfloat16, kInt8 };
enum class Policy { kLru, kLfu };

struct Admission {
  int64_t min_count = 0;  // 0 is off
  float default_value = 0;
  size_t bloom_blocks = 0;  // in each bucket; 0 counts exactly instead
  size_t bloom_probes = 0;
};

// A rule is off while its `every` or `max_rows` is 0.
struct Eviction {
  int64_t steps_to_live = 0, age_every = 0;
  float l2_threshold = 0;
  int64_t l2_every = 0;
  size_t max_rows = 0;
  Policy policy = Policy::kLru;
};

struct Storage {
  std::string ssd_path, mmap_path;  // empty is off
  size_t dram_bytes = 0;
  Policy policy = Policy::kLfu;
  bool rocksdb = false;
  Checksum checksum = nullptr;
};

struct Options {
  RowType row_type = RowType::kFloat32;
  Admission admission;
  Eviction eviction;
  Storage storage;
  // For serving: it takes in rows alone, and refuses training and questions about counts.
  bool lookups_only = false;

  // Sets the numbers by the names that tf_embedvar/table/options.py gives them.
  void Parse(std::map<std::string, double> numbers);
};

}  // namespace embedvar
