// What a worker and the servers of sharded tables send each other in a step.
//
// TensorFlow makes one call for each tensor that crosses between tasks, so all tables share three:
//   request := counts:i64[tables]  the distinct keys of each table
//   answer  := their rows, in that order
//   message := the step's numbers, and then for each table a head, keys, occurrences and gradients
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "core/lookup.h"
#include "core/update.h"

namespace embedvar {

// Which server has each bucket.
class Owners {
 public:
  Owners(const int32_t* by_bucket, size_t size, size_t servers);

  size_t servers() const { return servers_; }
  size_t operator()(int64_t key) const { return by_bucket_[BucketOf(key)]; }

 private:
  const int32_t* by_bucket_;
  size_t servers_;
};

template <class T>
struct Span {
  T* data;
  size_t size;
};

// Returns memory for so many words, which are for that server.
using Allocate = std::function<int64_t*(size_t server, size_t words)>;

size_t IdCount(const std::vector<Feature>& features);

// On the worker: makes the requests. `numbers` gets, for each id of each feature in turn, the place
// of its key among all of its table's keys in them.
void Route(const std::vector<Feature>& features, size_t tables, const Owners& owners,
           const Allocate& allocate, uint32_t* numbers, Workers workers);

// On a server: writes the answer, in the memory that allocate(floats) returns.
void Fetch(const std::vector<const Table*>& tables, Span<const int64_t> request,
           const std::function<float*(size_t)>& allocate, Workers workers);

// On the worker again: gives what Lookup would.
void Assemble(const std::vector<Feature>& features, const std::vector<int64_t>& widths,
              const std::vector<Span<const int64_t>>& requests,
              const std::vector<Span<const float>>& answers, Span<const uint32_t> numbers,
              const std::vector<LookupOutput>& outputs, Workers workers);

// What changes from step to step or from one optimizer to the next.
struct StepNumbers {
  uint64_t identity;
  int64_t iterations;
  float learning_rate;
  Span<const double> settings;
};

struct TablePackets {
  const std::string& name;
  size_t width;
  const float* packets;
  size_t packet_rows;
  float scale;
};

// On the worker: sums each table's packets by key, and makes the messages.
void Scatter(const StepNumbers& numbers, const std::vector<TablePackets>& tables,
             const Owners& owners, const Allocate& allocate, Workers workers);

// On a server: gives each step, which has its table, the gradient and the scale.
StepNumbers ReadMessage(Span<const int64_t> message, std::vector<TableStep>* steps);

}  // namespace embedvar
