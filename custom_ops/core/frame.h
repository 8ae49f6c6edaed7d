// The bytes of the row stream. docs/format.md describes them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/buckets.h"
#include "core/buffer.h"
#include "core/checksum.h"
#include "core/followers.h"
#include "core/rows.h"

namespace embedvar {

// A frame whose checksum and lengths are sound. Its arrays point into the bytes given.
struct Frame {
  Frame(std::string_view bytes, Checksum checksum);

  // A stream starts with an origin frame if it is whole, and with a delta frame if not.
  enum Kind : uint16_t { kOrigin = 1, kRows = 2, kDelta = 3 };
  Kind kind;
  uint64_t stream_id;
  size_t width = 0;

  std::string name;
  Origin origin;
  SavePoint parent;
  bool all_cells = false;

  uint64_t first_hash = 0, last_hash = 0;
  Progress progress;
  Rows rows;
  Rows linked;  // keys and usage; `links` says where their rows are
  const Link* links = nullptr;
  RowType link_type = RowType::kFloat32;
  Rows removed;  // keys alone
  Cells cells;
  Scratch<float> unpacked;  // the values, if the frame has them in a smaller type
};

// The buckets that a frame is about, going by its first bytes, which are not checked.
constexpr size_t kFrameStartBytes = 32;
Buckets BucketsOfFrame(std::string_view start);

std::string EncodeOrigin(const std::string& name, const Origin& origin, uint64_t stream_id,
                         Checksum checksum);
std::string EncodeDelta(const std::string& name, size_t width, const Changes& changes,
                        uint64_t stream_id, Checksum checksum);
std::string EncodeChunk(const Chunk& chunk, size_t width, uint64_t stream_id, Checksum checksum);

}  // namespace embedvar
