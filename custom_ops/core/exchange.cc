#include "core/exchange.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>

#include "core/decoder.h"
#include "core/distinct.h"

namespace embedvar {
namespace {

struct MessageHead {
  uint64_t identity;
  int64_t iterations;
  float learning_rate;
  uint32_t settings;
};

struct TableHead {
  uint32_t width, count;
  float scale;
  uint16_t table_has_keys, spoiled;
};

[[noreturn]] void FailMismatched() {
  Fail(Fault::kBadInput, "what a worker and a server sent each other does not fit their tables. ",
       "Run one release of tf_embedvar on the whole cluster.");
}

std::vector<size_t> CountByServer(const int64_t* keys, size_t count, const Owners& owners) {
  std::vector<size_t> counts(owners.servers());
  for (size_t i = 0; i < count; ++i) ++counts[owners(keys[i])];
  return counts;
}

// Calls visit(table, its first key, how many it has), having checked that the request has them.
template <class Visit>
void ForTablesIn(Span<const int64_t> request, size_t tables, const Visit& visit) {
  if (request.size < tables) FailMismatched();
  for (size_t t = 0, start = tables; t < tables; start += request.data[t++]) {
    if (static_cast<size_t>(request.data[t]) > request.size - start) FailMismatched();
    visit(t, request.data + start, request.data[t]);
  }
}

// One table's ids, from all its features.
class RoutedTable {
 public:
  void Add(const Feature& feature, uint32_t* numbers) {
    const Bags& bags = uses_.emplace_back(Use{{feature, 0, feature.bag_count}, numbers}).bags;
    if (feature.padding) std::fill_n(numbers, feature.id_count(), 0);
    ids_ += bags.key_count();
  }
  size_t ids() const { return ids_; }

  void Number(const Owners& owners) {
    RequireNumberable(ids_);
    keys_ = Scratch<int64_t>(ids_ + 2);
    numbers_ = Scratch<uint32_t>(ids_);
    int64_t* end = keys_.data() + 1;
    for (const Use& use : uses_) end = std::copy_n(use.bags.keys(), use.bags.key_count(), end);
    const auto note = [out = numbers_.data()](size_t i, uint32_t number, uint32_t) {
      out[i] = number - 1;
    };
    distinct_ = NumberKeys(keys_.data(), ids_, note);
    counts = CountByServer(keys_.data() + 1, distinct_, owners);
  }

  void Write(const Owners& owners) {
    std::vector<uint32_t> next(counts.size());
    std::exclusive_scan(counts.begin(), counts.end(), next.begin(), 0);
    const Scratch<uint32_t> places(distinct_);
    for (size_t k = 0; k < distinct_; ++k) {
      const size_t server = owners(keys_[k + 1]);
      *outputs[server]++ = keys_[k + 1];
      places[k] = next[server]++;
    }
    const uint32_t* number = numbers_.data();
    for (const auto& [bags, out] : uses_) {
      for (size_t i = 0; i < bags.key_count(); ++i) out[bags.position(i)] = places[*number++];
    }
  }

  // By server: how many keys it gets, and where they go.
  std::vector<size_t> counts;
  std::vector<int64_t*> outputs;

 private:
  struct Use {
    Bags bags;
    uint32_t* numbers;
  };

  std::vector<Use> uses_;
  size_t ids_ = 0, distinct_ = 0;
  Scratch<int64_t> keys_;
  Scratch<uint32_t> numbers_;
};

// Hands out the fields that a Decoder will find.
class Fields {
 public:
  explicit Fields(int64_t* words) : next_(words) {}

  template <class T>
  T* Take(size_t count = 1) {
    T* items = reinterpret_cast<T*>(next_);
    next_ += Padded(count * sizeof(T)) / 8;
    if (count > 0) std::memset(next_ - 1, 0, sizeof(*next_));  // the padding
    return items;
  }

 private:
  int64_t* next_;
};

struct GradientOutput {
  int64_t* keys;
  uint32_t* occurrences;
  float* values;
};

void Distribute(const Gradient& gradient, size_t width, const Owners& owners,
                GradientOutput* outputs) {
  Vectorized(width, [&](size_t width) {
    for (size_t i = 0; i < gradient.count; ++i) {
      GradientOutput& out = outputs[owners(gradient.keys[i])];
      *out.keys++ = gradient.keys[i];
      *out.occurrences++ = gradient.occurrences[i];
      Columns{width}.Copy(gradient.values + i * width, out.values);
      out.values += width;
    }
  });
}

}  // namespace

Owners::Owners(const int32_t* by_bucket, size_t size, size_t servers)
    : by_bucket_(by_bucket), servers_(servers) {
  const auto is_server = [&](int32_t owner) { return static_cast<size_t>(owner) < servers; };
  if (size != kBuckets || !std::all_of(by_bucket, by_bucket + size, is_server)) {
    Fail(Fault::kBadInput, "each of the ", kBuckets, " buckets needs one of the servers.");
  }
}

size_t IdCount(const std::vector<Feature>& features) {
  size_t count = 0;
  for (const Feature& feature : features) count += feature.id_count();
  return count;
}

void Route(const std::vector<Feature>& features, size_t tables, const Owners& owners,
           const Allocate& allocate, uint32_t* numbers, Workers workers) {
  std::vector<RoutedTable> routed(tables);
  for (const Feature& feature : features) {
    routed[feature.table].Add(feature, numbers);
    numbers += feature.id_count();
  }
  std::vector<size_t> costs;
  for (const RoutedTable& table : routed) costs.push_back(table.ids() * Workers::kKeyCost / 2);
  workers.ForEachByCost(costs, [&](size_t t, Workers) { routed[t].Number(owners); });
  for (size_t server = 0; server < owners.servers(); ++server) {
    size_t words = tables;
    for (const RoutedTable& table : routed) words += table.counts[server];
    int64_t *count = allocate(server, words), *keys = count + tables;
    for (RoutedTable& table : routed) {
      table.outputs.push_back(keys);
      keys += * count++ = table.counts[server];
    }
  }
  workers.ForEachByCost(costs, [&](size_t t, Workers) { routed[t].Write(owners); });
}

void Fetch(const std::vector<const Table*>& tables, Span<const int64_t> request,
           const std::function<float*(size_t)>& allocate, Workers workers) {
  std::vector<Feature> features(tables.size());
  size_t floats = 0;
  ForTablesIn(request, tables.size(), [&](size_t t, const int64_t* keys, size_t count) {
    features[t].table = t;
    features[t].ids = keys;
    features[t].bag_count = count;
    floats += count * tables[t]->width();
  });
  float* answer = allocate(floats);
  std::vector<LookupOutput> outputs;
  for (size_t t = 0; t < tables.size(); ++t) {
    outputs.push_back({{answer, tables[t]->width()}});
    answer += features[t].bag_count * tables[t]->width();
  }
  Lookup(tables, features, outputs, workers);
}

void Assemble(const std::vector<Feature>& features, const std::vector<int64_t>& widths,
              const std::vector<Span<const int64_t>>& requests,
              const std::vector<Span<const float>>& answers, Span<const uint32_t> numbers,
              const std::vector<LookupOutput>& outputs, Workers workers) {
  if (numbers.size != IdCount(features)) FailMismatched();
  std::vector<std::vector<const float*>> rows(widths.size());
  for (size_t server = 0; server < requests.size(); ++server) {
    size_t used = 0;
    ForTablesIn(requests[server], widths.size(), [&](size_t t, const int64_t*, size_t count) {
      if (count * widths[t] > answers[server].size - used) FailMismatched();
      for (size_t i = 0; i < count; ++i, used += widths[t]) {
        rows[t].push_back(answers[server].data + used);
      }
    });
    if (used != answers[server].size) FailMismatched();
  }
  std::vector<FetchedRows> fetched;
  for (const Feature& feature : features) {
    const std::vector<const float*>& own = rows[feature.table];
    fetched.push_back(
        {static_cast<size_t>(widths[feature.table]), own.data(), own.size(), numbers.data});
    numbers.data += feature.id_count();
  }
  Lookup(fetched, features, outputs, workers);
}

void Scatter(const StepNumbers& numbers, const std::vector<TablePackets>& tables,
             const Owners& owners, const Allocate& allocate, Workers workers) {
  const size_t servers = owners.servers();
  std::vector<size_t> costs;
  for (const TablePackets& table : tables) costs.push_back(table.packet_rows * kPacketWidth);
  std::vector<std::optional<MergedGradient>> merged(tables.size());
  std::vector<std::vector<size_t>> counts(tables.size());
  workers.ForEachByCost(costs, [&](size_t t, Workers helpers) {
    const TablePackets& table = tables[t];
    About(table.name,
          [&] { merged[t].emplace(table.packets, table.packet_rows, table.width, helpers); });
    counts[t] = CountByServer(merged[t]->gradient().keys, merged[t]->gradient().count, owners);
  });

  std::vector<GradientOutput> outputs(tables.size() * servers);
  for (size_t server = 0; server < servers; ++server) {
    size_t bytes = sizeof(MessageHead) + numbers.settings.size * sizeof(double);
    for (size_t t = 0; t < tables.size(); ++t) {
      const size_t count = counts[t][server];
      bytes += sizeof(TableHead) + count * sizeof(int64_t) + Padded(count * sizeof(uint32_t)) +
               Padded(count * tables[t].width * sizeof(float));
    }
    Fields out(allocate(server, bytes / 8));
    const auto [settings, setting_count] = numbers.settings;
    *out.Take<MessageHead>() = {numbers.identity, numbers.iterations, numbers.learning_rate,
                                static_cast<uint32_t>(setting_count)};
    std::copy_n(settings, setting_count, out.Take<double>(setting_count));
    for (size_t t = 0; t < tables.size(); ++t) {
      const uint32_t width = tables[t].width, count = counts[t][server];
      *out.Take<TableHead>() = {width, count, tables[t].scale, merged[t]->gradient().count > 0,
                                server == 0 && merged[t]->spoiled()};
      outputs[t * servers + server] = {out.Take<int64_t>(count), out.Take<uint32_t>(count),
                                       out.Take<float>(size_t{count} * width)};
    }
  }
  workers.ForEachByCost(costs, [&](size_t t, Workers) {
    Distribute(merged[t]->gradient(), tables[t].width, owners, &outputs[t * servers]);
  });
}

StepNumbers ReadMessage(Span<const int64_t> message, std::vector<TableStep>* steps) {
  Decoder in({reinterpret_cast<const char*>(message.data), message.size * sizeof(int64_t)});
  const auto head = in.Get<MessageHead>();
  const double* settings = in.GetArray<double>(head.settings);
  for (TableStep& step : *steps) {
    const auto [width, count, scale, table_has_keys, spoiled] = in.Get<TableHead>();
    if (width != step.table->width()) FailMismatched();
    const Gradient gradient{count, in.GetArray<int64_t>(count), in.GetArray<uint32_t>(count),
                            in.GetArray<float>(count, width)};
    step.of_shard = {gradient, table_has_keys != 0, spoiled != 0};
    step.packet_rows = PacketWriter(count, width).rows();
    step.scale = scale;
  }
  if (!in.done()) FailMismatched();
  return {head.identity, head.iterations, head.learning_rate, {settings, head.settings}};
}

}  // namespace embedvar
