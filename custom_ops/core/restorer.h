#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "core/frame.h"
#include "core/selection.h"
#include "core/stream.h"

namespace embedvar {

// Replaces a table's contents with those of a whole stream and the deltas that follow it, and
// checks that nothing is missing. A shard takes its own buckets, and needs only their frames.
class Restorer {
 public:
  // With `resize`, rows of another width keep their leading columns, and the table its origin.
  explicit Restorer(Table* table, bool resize = false)
      : table_(table), resize_(resize), wanted_(table->buckets()) {}

  // Instead of a whole stream: the table becomes a cover of `base`, and takes the deltas.
  void Cover(const Table& base);
  // For a table that was saved in shards. The next stream has these buckets, and follows the stream
  // `after`, or is whole if that is 0. Streams must come in the order in which they were saved.
  void Expect(const Buckets& saved, uint64_t after);

  void Take(const Frame& frame);

  // A stream that links segments needs their sizes in bytes before it. After it, each is given from
  // start to end, in pieces of whole records. The record size is 0 for one that it does not link.
  void ExpectSegments(std::vector<uint64_t> sizes) { segment_sizes_ = std::move(sizes); }
  size_t RecordSize(uint32_t segment) const;
  void TakeRecords(uint32_t segment, std::string_view records, Checksum checksum);

  void RequireComplete() const;
  void Finish();
  uint64_t stream_id() const { return cursor_.stream_id; }
  // False if the table's options made it hold something else than what was saved.
  bool exact() const { return exact_; }

 private:
  struct Segment {
    Progress progress;  // when it was linked
    RowType row_type;
    std::vector<uint32_t> wanted;  // as bits
    size_t next_record = 0;
  };

  void Begin(const Frame& frame);
  bool WantsAny(uint64_t first_hash, uint64_t last_hash) const;
  void TakeLinks(const Frame& frame, const Selection& own);
  template <class Use>
  void WithResized(const Progress& saved, Rows rows, const Use& use) const;

  Table* table_;
  bool resize_, exact_ = true;
  Buckets wanted_;
  Cursor cursor_ = {};
  size_t width_ = 0;  // of the streams; 0 before the first
  Origin own_origin_;
  std::vector<uint64_t> segment_sizes_;
  std::map<uint32_t, Segment> segments_;
  size_t awaited_ = 0;        // linked keys without their row yet,
  uint64_t awaited_sum_ = 0;  // and the sum of their hashes
};

// Writes a cover's changes to its base, in batches so small that lookups hardly wait. What the
// cover reads stays the same throughout, even if this fails.
void Flatten(const Table& cover, Table* base);

}  // namespace embedvar
