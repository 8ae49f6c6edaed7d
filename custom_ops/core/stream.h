// The row stream: a table, or what has changed in it, as a sequence of self-checking frames.
//
// Checkpoints, Keras files, exports and copies all move frames without looking inside them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/table.h"

namespace embedvar {

// How far a stream has been read out. All zeros is the start.
struct Cursor {
  uint64_t stream_id;
  uint64_t generation;
  uint64_t next_hash;
  uint64_t finished;

  void Pass(uint64_t last_hash, uint64_t end = kLastHash) {
    next_hash = last_hash + 1;
    finished = last_hash == end;
  }
};

// Returns the next frame. The table may be trained between calls: a key that it holds throughout
// comes exactly once, and whole.
std::string ReadFrame(const Table& table, const Table::ChunkRequest& request, Checksum checksum,
                      Cursor* cursor);

// Reads out a stream for a follower, who can later ask for what has changed since.
class FollowedStream {
 public:
  // With `delta`, it has only the changes, if the table knows them.
  FollowedStream(Table* table, uint64_t follower, SavePoint here, bool delta);

  std::string ReadFrame(Table::ChunkRequest request, Checksum checksum, Cursor* cursor) const;

 private:
  const Table& table_;
  const uint64_t stream_id_;
  Table::Following following_;
};

}  // namespace embedvar
