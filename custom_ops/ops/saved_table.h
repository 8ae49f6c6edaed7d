// Finds and takes in the streams that a table needs from a checkpoint and its ancestors.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "ops/bundle.h"

namespace embedvar {

// Opens each checkpoint once, for all tables.
class SavedBundles {
 public:
  explicit SavedBundles(tf::Env* env) : env_(env) {}
  SavedBundle& operator[](const std::string& prefix) {
    return open_.try_emplace(prefix, env_, prefix).first->second;
  }

 private:
  tf::Env* env_;
  std::map<std::string, SavedBundle> open_;
};

class SavedTable {
 public:
  // Reads no rows. `held` are streams that the caller has taken in already.
  SavedTable(SavedBundles* bundles, const std::string& prefix, const std::string& key,
             const Buckets& wanted, const std::set<uint64_t>& held = {});

  // Whether it has only the deltas that follow `held`.
  bool continues() const { return continues_; }
  void Restore(Restorer* restorer, Workers workers);

  // After Restore: the last stream of each saved shard.
  std::vector<SavePoint> ends() const;

 private:
  struct Stream {
    std::string prefix, key;
  };
  struct Shard {
    Buckets buckets;
    std::vector<Stream> chain;  // the newest first
    uint64_t taken = 0;         // the id of the last stream that has been taken in
  };

  void FindShards(const std::string& prefix, const std::string& key);
  // Leads back to a whole stream, or to one of `held`, and returns whether it did the latter.
  bool FindChain(Shard* shard, const std::set<uint64_t>& held);
  void Take(const Stream& stream, const Buckets& buckets, Restorer* restorer, Workers workers);

  SavedBundles& bundles_;
  Buckets wanted_;
  std::vector<Shard> shards_;
  bool continues_;
};

}  // namespace embedvar
