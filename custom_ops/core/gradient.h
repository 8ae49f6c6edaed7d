// Sums a table's gradient by key.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/buffer.h"
#include "core/feature.h"
#include "core/packet.h"
#include "core/workers.h"

namespace embedvar {

// A lookup, and the gradient of its output.
struct Upstream {
  const Feature* feature;
  Vectors<const float> gradient;
  const float* rows;  // what the lookup read; needed under `max_norm`
};

struct PacketRequest {
  const std::vector<Upstream>* lookups;  // all those of one table
  size_t width;
  bool inspect;             // see PacketWriter::Finish
  bool overflowed = false;  // set by MakePackets, under `inspect`
};

// Makes one packet for each request, in the memory that allocate(request, rows) returns.
void MakePackets(std::vector<PacketRequest>* requests,
                 const std::function<float*(size_t, size_t)>& allocate, Workers workers);

class GradientSum;

// The one gradient that a tensor of packets amounts to.
class MergedGradient {
 public:
  MergedGradient(const float* packets, size_t rows, size_t width, Workers workers);
  ~MergedGradient();

  const Gradient& gradient() const { return gradient_; }
  bool spoiled() const { return reader_.spoiled(); }
  // Of the finite keys' gradients times `scale`. It does not depend on the order of the keys.
  double SquaredNorm(float scale) const;

 private:
  size_t width_;
  PacketReader reader_;
  std::unique_ptr<GradientSum> sum_;  // null when there is nothing to merge
  Scratch<float> values_;
  Gradient gradient_;
};

}  // namespace embedvar
