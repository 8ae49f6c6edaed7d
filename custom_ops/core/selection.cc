#include "core/selection.h"

#include <algorithm>

#include "core/decoder.h"

namespace embedvar {

template <class T>
const T* Selection::Gather(const T* from, const Positions& positions, size_t count, size_t width) {
  if (!from) return nullptr;
  T* copy =
      reinterpret_cast<T*>(copies_.emplace_back(Padded(count * width * sizeof(T)) / 8).data());
  for (size_t i = 0; i < count; ++i)
    std::copy_n(from + positions[i] * width, width, copy + i * width);
  return copy;
}

// Narrows the keys and their usage, and returns where those that are left were.
Selection::Positions Selection::Select(Rows* from, const Buckets& buckets) {
  Positions kept;
  for (size_t i = 0; i < from->count + from->waiting; ++i) {
    if (buckets[BucketOf(from->keys[i])]) kept.push_back(i);
  }
  from->count = std::lower_bound(kept.begin(), kept.end(), from->count) - kept.begin();
  from->waiting = kept.size() - from->count;
  for (const auto column : {&Rows::keys, &Rows::frequencies, &Rows::versions}) {
    from->*column = Gather(from->*column, kept, kept.size());
  }
  return kept;
}

Selection::Selection(const Frame& frame, const Buckets& buckets)
    : rows(frame.rows),
      linked(frame.linked),
      removed(frame.removed),
      links(frame.links),
      cells(frame.cells) {
  if ((BucketsOf(frame.first_hash, frame.last_hash) & ~buckets).none()) return;
  Positions kept = Select(&rows, buckets);
  rows.values = Gather(rows.values, kept, rows.count, frame.width);
  rows.slots = Gather(rows.slots, kept, rows.count, TotalWidth(frame.progress.slots));
  kept = Select(&linked, buckets);
  links = Gather(links, kept, linked.count);
  Select(&removed, buckets);

  kept.clear();
  for (size_t i = 0; i < cells.count; ++i) {
    if (buckets[cells.numbers[i] / cells.blocks]) kept.push_back(i);
  }
  cells.count = kept.size();
  cells.numbers = Gather(cells.numbers, kept, cells.count);
  cells.data = Gather(cells.data, kept, cells.count, kBlockCells * cells.cell_bytes);
}

}  // namespace embedvar
