// The row stream: a table as a sequence of self-checking frames. docs/format.md has the bytes.
//
// Checkpoints, Keras files, exports and copies all move frames without looking inside them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/rows.h"
#include "core/table.h"

namespace embedvar {

// How far a stream has been read out. All zeros is the start.
struct Cursor {
  uint64_t stream_id;
  uint64_t generation;
  uint64_t next_hash;
  uint64_t finished;
};

// Returns the next frame, with at most about `max_bytes` of rows. The table may be trained between
// calls: a key that it holds throughout comes exactly once, and whole.
std::string ReadFrame(const Table& table, Table::Detail detail, size_t max_bytes, Checksum checksum,
                      Cursor* cursor);

// A frame whose checksum and lengths are sound. `rows` points into the bytes given.
struct Frame {
  Frame(std::string_view bytes, Checksum checksum);

  uint64_t stream_id;
  std::optional<Origin> origin;  // only in the first frame, along with the name
  std::string name;

  size_t width = 0;
  uint64_t first_hash = 0, last_hash = 0;
  Progress progress;
  Rows rows;
  Cells cells;
};

// Replaces a table's contents with those of a stream, and checks that the stream is complete.
class Restorer {
 public:
  explicit Restorer(Table* table) : table_(table) {}

  void Take(const Frame& frame);
  void Finish();

 private:
  Table* table_;
  Cursor cursor_ = {};
};

}  // namespace embedvar
