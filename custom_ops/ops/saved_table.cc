#include "ops/saved_table.h"

#include <algorithm>

#include "tensorflow/core/platform/path.h"

namespace embedvar {
namespace {

struct SavedFrame {
  explicit SavedFrame(const Extent& extent)
      : path(extent.path()),
        bytes(extent.ReadAll()),
        frame({bytes.data(), extent.size()}, MaskedCrc32c) {}

  std::string path;
  Scratch<char> bytes;
  Frame frame;
};

SavedFrame LoadFrame(const Extent& extent) {
  return AboutFile(extent.path(), [&] { return SavedFrame(extent); });
}

std::string StartOf(const Extent& extent, size_t most) {
  return AboutFile(extent.path(), [&] { return extent.ReadStart(most); });
}

}  // namespace

SavedTable::SavedTable(SavedBundles* bundles, const std::string& prefix, const std::string& key,
                       const Buckets& wanted, const std::set<uint64_t>& held)
    : bundles_(*bundles), wanted_(wanted) {
  FindShards(prefix, key);
  const auto follows_held = [&](Shard& shard) { return FindChain(&shard, held); };
  continues_ = !held.empty() && std::all_of(shards_.begin(), shards_.end(), follows_held);
  if (continues_) return;
  for (Shard& shard : shards_) FindChain(&shard, {});
}

void SavedTable::FindShards(const std::string& prefix, const std::string& key) {
  Buckets found;
  size_t count = 0;
  for (; const auto extent = bundles_[prefix].Find(BucketsKey(ShardKey(key, count))); ++count) {
    const Buckets buckets = FromBytes(StartOf(*extent, kBuckets / 8));
    if ((found & buckets).any()) Fail(Fault::kDamaged, "'", prefix, "' has a bucket twice.");
    found |= buckets;
    if ((buckets & wanted_).any()) shards_.push_back({buckets, {{prefix, ShardKey(key, count)}}});
  }
  if (count == 0) return shards_.push_back({~Buckets(), {{prefix, key}}});
  if (!found.all()) Fail(Fault::kDamaged, "'", prefix, "' lacks a shard of the table.");
}

bool SavedTable::FindChain(Shard* shard, const std::set<uint64_t>& held) {
  std::vector<Stream>& chain = shard->chain;
  chain.resize(1);
  shard->taken = 0;
  for (std::set<std::string> seen;;) {
    const auto [prefix, key] = chain.back();
    if (!seen.insert(prefix).second) Fail(Fault::kDamaged, "'", prefix, "' is its own ancestor.");
    const std::optional<Extent> extent = bundles_[prefix].FindFrame(key, 0);
    if (!extent) Fail(Fault::kDamaged, "'", prefix, "' is damaged, or has no table '", key, "'.");
    const SavedFrame first = LoadFrame(*extent);
    if (first.frame.kind != Frame::kDelta) return false;
    const SavePoint& parent = first.frame.parent;
    if (held.count(parent.stream_id)) {
      shard->taken = parent.stream_id;
      return true;
    }
    chain.push_back({tf::io::JoinPath(tf::io::Dirname(prefix), parent.file), parent.key});
  }
}

// A checkpoint at a time, since an older stream would bring back the slots of its day.
void SavedTable::Restore(Restorer* restorer, Workers workers) {
  size_t longest = 0;
  for (const Shard& shard : shards_) longest = std::max(longest, shard.chain.size());
  for (size_t age = longest; age-- > 0;) {
    for (Shard& shard : shards_) {
      if (age >= shard.chain.size()) continue;
      restorer->Expect(shard.buckets, shard.taken);
      Take(shard.chain[age], shard.buckets & wanted_, restorer, workers);
      shard.taken = restorer->stream_id();
    }
  }
  AboutFile(shards_.at(0).chain[0].prefix, [&] { restorer->Finish(); });
}

void SavedTable::Take(const Stream& stream, const Buckets& buckets, Restorer* restorer,
                      Workers workers) {
  SavedBundle& bundle = bundles_[stream.prefix];
  std::vector<uint64_t> sizes;
  while (const auto extent = bundle.Find(SegmentKey(stream.key, sizes.size()))) {
    sizes.push_back(extent->size());
  }
  restorer->ExpectSegments(sizes);

  size_t frames = 0;
  const auto next = [&]() -> std::optional<SavedFrame> {
    while (const std::optional<Extent> extent = bundle.FindFrame(stream.key, frames++)) {
      if (wanted_.all() || (BucketsOfFrame(StartOf(*extent, kFrameStartBytes)) & buckets).any()) {
        return LoadFrame(*extent);
      }
    }
    return {};
  };
  workers.Pipeline(next, [&](const SavedFrame& saved) {
    AboutFile(saved.path, [&] { restorer->Take(saved.frame); });
  });

  for (uint32_t number = 0; number < sizes.size(); ++number) {
    const size_t size = restorer->RecordSize(number);
    if (size == 0) continue;
    const std::optional<Extent> extent = bundle.Find(SegmentKey(stream.key, number));
    AboutFile(extent->path(), [&] {
      extent->ForPieces(size, [&](std::string_view piece) {
        restorer->TakeRecords(number, piece, MaskedCrc32c);
      });
    });
  }
  AboutFile(stream.prefix, [&] { restorer->RequireComplete(); });
}

std::vector<SavePoint> SavedTable::ends() const {
  std::vector<SavePoint> ends;
  for (const Shard& shard : shards_) {
    const Stream& newest = shard.chain[0];
    ends.push_back({shard.taken, std::string(tf::io::Basename(newest.prefix)), newest.key});
  }
  return ends;
}

}  // namespace embedvar
