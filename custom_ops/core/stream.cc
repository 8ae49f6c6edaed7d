#include "core/stream.h"

#include "core/frame.h"

namespace embedvar {
namespace {

uint64_t NewStreamId() { return RandomBits() | 1; }

}  // namespace

std::string ReadFrame(const Table& table, const Table::ChunkRequest& request, Checksum checksum,
                      Cursor* cursor) {
  if (cursor->stream_id == 0) {
    const auto [origin, generation] = table.ReadOrigin();
    *cursor = {NewStreamId(), generation, 0, false};
    return EncodeOrigin(table.name(), origin, cursor->stream_id, checksum);
  }
  const Chunk chunk = table.ReadChunk(cursor->generation, cursor->next_hash, request);
  cursor->Pass(chunk.last_hash, request.last_hash);
  return EncodeChunk(chunk, table.width(), cursor->stream_id, checksum);
}

FollowedStream::FollowedStream(Table* table, uint64_t follower, SavePoint here, bool delta)
    : table_(*table), stream_id_(here.stream_id = NewStreamId()) {
  following_ = table->Follow(follower, std::move(here));
  if (!delta) following_.changes.reset();
  if (following_.changes) SortDistinct(&following_.changes->keys);
}

std::string FollowedStream::ReadFrame(Table::ChunkRequest request, Checksum checksum,
                                      Cursor* cursor) const {
  const std::optional<Changes>& changes = following_.changes;
  if (cursor->stream_id == 0) {
    *cursor = {stream_id_, following_.generation, 0, false};
    if (changes) return EncodeDelta(table_.name(), table_.width(), *changes, stream_id_, checksum);
    return EncodeOrigin(table_.name(), table_.ReadOrigin().first, stream_id_, checksum);
  }
  if (changes) {
    request.changes = &*changes;
    request.link = nullptr;  // a delta is meant to be small
  }
  return embedvar::ReadFrame(table_, request, checksum, cursor);
}

}  // namespace embedvar
