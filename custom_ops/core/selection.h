#pragma once

#include <memory>
#include <vector>

#include "core/buckets.h"
#include "core/frame.h"

namespace embedvar {

// What a rows frame has of some buckets. It copies nothing if the frame has no others.
class Selection {
 public:
  Selection(const Frame& frame, const Buckets& buckets);

  // As in Frame.
  Rows rows, linked, removed;
  const Link* links;
  Cells cells;

 private:
  using Positions = std::vector<size_t>;

  Positions Select(Rows* from, const Buckets& buckets);
  template <class T>
  const T* Gather(const T* from, const Positions& positions, size_t count, size_t width = 1);

  std::vector<Scratch<uint64_t>> copies_;
};

}  // namespace embedvar
