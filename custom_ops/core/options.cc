#include "core/options.h"

#include <cfloat>

#include "core/bloom.h"
#include "core/error.h"

namespace embedvar {

void Options::Parse(std::map<std::string, double> numbers) {
  const auto take = [&](const char* name, double least = 0, double most = 0x1p63 - 1024) {
    const auto entry = numbers.extract(name);
    const double value = entry ? entry.mapped() : 0;
    if (!(value >= least && value <= most)) {
      Fail(Fault::kBadInput, "the option `", name, "` is out of range. Received: ", value);
    }
    return value;
  };
  const auto policy = [&](const char* name) { return take(name) ? Policy::kLfu : Policy::kLru; };

  lookups_only = take("lookups_only");
  row_type = static_cast<RowType>(static_cast<int>(take("row_type", 0, lookups_only ? 3 : 2)));
  admission.min_count = take("min_count", 0, UINT32_MAX);
  admission.default_value = take("default_value", -FLT_MAX, FLT_MAX);
  admission.bloom_blocks = take("bloom_blocks", 0, Bloom::kMostBlocks);
  admission.bloom_probes = take("bloom_probes", admission.bloom_blocks > 0, 256);
  eviction.age_every = take("age_every");
  eviction.steps_to_live = take("steps_to_live", eviction.age_every > 0);
  eviction.l2_every = take("l2_every");
  eviction.l2_threshold = take("l2_threshold", 0, FLT_MAX);
  eviction.max_rows = take("max_rows", 0, 0x1p60);
  eviction.policy = policy("evict_lfu");
  storage.dram_bytes = take("dram_bytes");
  storage.policy = policy("cache_lfu");
  storage.rocksdb = take("rocksdb");
  if (!numbers.empty())
    Fail(Fault::kBadInput, "there is no option `", numbers.begin()->first, "`.");
}

}  // namespace embedvar
