// Shards, and covers, against one plain table.

#include <atomic>
#include <deque>

#include "core/exchange.h"
#include "tests/support.h"

namespace embedvar::testing {
namespace {

constexpr size_t kWidth = 3, kServers = 3;

class ShardTest : public ::testing::Test {
 protected:
  ShardTest() {
    for (size_t bucket = 0; bucket < kBuckets; ++bucket) by_bucket_[bucket] = bucket / 7 % kServers;
    for (size_t server = 0; server < kServers; ++server) {
      Share share;
      for (size_t b = 0; b < kBuckets; ++b) share.buckets[b] = by_bucket_[b] == int(server);
      shards_.emplace_back("shard", RandomOrigin(kWidth)).Keep(share);
    }
  }

  Owners owners() const { return {by_bucket_.data(), kBuckets, kServers}; }

  Floats ReadShards(const Keys& keys, Workers workers) {
    Feature feature;
    feature.ids = keys.data();
    feature.bag_count = keys.size();
    std::vector<Keys> requests(kServers);
    std::vector<uint32_t> numbers(keys.size());
    Route({feature}, 1, owners(), Into(&requests), numbers.data(), workers);
    std::vector<Floats> answers(kServers);
    std::vector<Span<const int64_t>> asked;
    std::vector<Span<const float>> answered;
    for (size_t s = 0; s < kServers; ++s) {
      asked.push_back({requests[s].data(), requests[s].size()});
      const auto allocate = [&](size_t size) { return answers[s].resize(size), answers[s].data(); };
      Fetch({&shards_[s]}, asked[s], allocate, workers);
      answered.push_back({answers[s].data(), answers[s].size()});
    }
    Floats vectors(keys.size() * kWidth);
    Assemble({feature}, {kWidth}, asked, answered, {numbers.data(), numbers.size()},
             {{{vectors.data(), kWidth}}}, workers);
    return vectors;
  }

  std::vector<Keys> Messages(const Keys& keys, const Floats& gradients, Workers workers) {
    const Floats packet = PacketOf(keys, gradients, kWidth);
    const std::string name = "table";
    std::vector<Keys> messages(kServers);
    Scatter({}, {{name, kWidth, packet.data(), packet.size() / kPacketWidth, 1}}, owners(),
            Into(&messages), workers);
    return messages;
  }

  void Apply(size_t server, Span<const int64_t> message) {
    std::vector<TableStep> steps = {{&shards_[server], nullptr, 0}};
    ReadMessage(message, &steps);
    ApplyStep(Adagrad(), &steps, {});
  }

  Contents AllShards() const {
    Contents all;
    for (const Table& shard : shards_) {
      for (const auto& entry : ContentsOf(shard)) EXPECT_TRUE(all.insert(entry).second);
    }
    return all;
  }

  static Allocate Into(std::vector<Keys>* words) {
    return [words](size_t s, size_t size) { return (*words)[s].resize(size), (*words)[s].data(); };
  }

  std::vector<int32_t> by_bucket_ = std::vector<int32_t>(kBuckets);
  std::deque<Table> shards_;
  Table whole_{"whole", RandomOrigin(kWidth)};
};

TEST_F(ShardTest, StepsGiveTheBitsOfOneTable) {
  Threads threads;
  Random random(1);
  const Keys pool = HostileKeys(5000);
  for (const size_t count : {1, 0, 40, 30'000, 2}) {
    const Keys keys = Draw(pool, count, &random);
    const Floats vectors = Read(whole_, keys);
    ASSERT_EQ(ReadShards(keys, {&threads, 3}), vectors);
    Train(&whole_, keys, vectors);
    const std::vector<Keys> messages = Messages(keys, vectors, {&threads, 3});
    for (size_t s = 0; s < kServers; ++s) Apply(s, {messages[s].data(), messages[s].size()});
  }
  EXPECT_TRUE(AllShards() == ContentsOf(whole_));
}

TEST_F(ShardTest, ACutMessageChangesNothing) {
  const Keys keys = HostileKeys(30), message = Messages(keys, Floats(90, 1), {})[0];
  for (size_t size = 0; size < message.size(); ++size) {
    EXPECT_THROW(Apply(0, {message.data(), size}), Error);
  }
  EXPECT_EQ(shards_[0].size(), 0u);
}

TEST_F(ShardTest, EachShardRestoresAndKeepsItsOwnBuckets) {
  const Keys keys = HostileKeys(3000);
  Train(&whole_, keys, Read(whole_, keys));
  for (Table& shard : shards_) Restore(&shard, Frames(whole_, 5000));
  EXPECT_TRUE(AllShards() == ContentsOf(whole_));
  whole_.Keep({shards_[1].buckets()});
  EXPECT_TRUE(ContentsOf(whole_) == ContentsOf(shards_[1]));
}

TEST(CoverTest, ReadersSeeTheDeltaThroughoutItsFlattening) {
  Options serving;
  serving.lookups_only = true;
  Table trained("trained", RandomOrigin(kWidth));
  Table base("base", RandomOrigin(kWidth), serving), cover("cover", RandomOrigin(kWidth), serving);
  const auto save = [&](bool delta, Restorer* restorer) {
    const FollowedStream stream(&trained, 1, {0, "file", "key"}, delta);
    for (Cursor cursor = {}; !cursor.finished;) {
      restorer->Take(Frame(stream.ReadFrame({1 << 16}, PlainChecksum, &cursor), PlainChecksum));
    }
    restorer->Finish();
  };
  const Keys keys = HostileKeys(20'000), old(keys.begin(), keys.begin() + 12'000),
             young(keys.begin() + 6000, keys.end());
  Train(&trained, old, Read(trained, old));
  Restorer whole(&base), changes(&cover);
  save(false, &whole);
  const Floats before = Read(trained, keys);
  Train(&trained, young, Read(trained, young));
  trained.Remove(keys.data(), 3000);
  changes.Cover(base);
  changes.Expect(~Buckets(), whole.stream_id());
  save(true, &changes);
  EXPECT_EQ(Read(base, keys), before);

  const Floats after = Read(trained, keys);
  std::atomic<bool> done = false;
  std::thread reader([&] {
    do {
      EXPECT_TRUE(Read(cover, keys) == after);
    } while (!done);
  });
  Flatten(cover, &base);
  done = true;
  reader.join();
  EXPECT_EQ(Read(base, keys), after);
  EXPECT_EQ(base.size(), trained.size());
}

TEST(Int8Test, WhatWasDecodedEncodesToTheSameBytes) {
  Random random(2);
  const RowCodec codec(13, RowType::kInt8);
  for (int exponent = -120; exponent <= 126; ++exponent) {
    Floats row(13);
    for (float& x : row)
      x = std::ldexp(std::uniform_real_distribution<float>(-2, 2)(random), exponent);
    std::string first(codec.bytes(), 0), second = first;
    codec.Encode(row.data(), first.data());
    codec.Decode(first.data(), row.data());
    codec.Encode(row.data(), second.data());
    ASSERT_EQ(first, second) << exponent;
  }
}

}  // namespace
}  // namespace embedvar::testing
