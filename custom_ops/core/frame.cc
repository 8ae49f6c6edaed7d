#include "core/frame.h"

#include <algorithm>
#include <cstring>

#include "core/bloom.h"
#include "core/decoder.h"
#include "core/error.h"
#include "core/row_codec.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are read in place");

namespace embedvar {
namespace {

constexpr uint32_t kMagic = 0x53525645;  // "EVRS"
constexpr uint16_t kFormatVersion = 2;
// A rows frame whose values are as a table stores them. The other kinds are as in version 1.
constexpr uint16_t kPackedRows = 4;

struct Preamble {
  uint32_t magic;
  uint16_t version, kind;
  uint64_t stream_id;
};

[[noreturn]] void FailMalformed() {
  Fail(Fault::kDamaged, "a frame of the saved table is malformed.");
}

class Encoder {
 public:
  Encoder(uint16_t kind, uint64_t stream_id, size_t expected_bytes) {
    bytes_.reserve(expected_bytes + 1024);
    Put(Preamble{kMagic, kind == kPackedRows ? kFormatVersion : uint16_t{1}, kind, stream_id});
  }

  template <class T>
  void PutArray(const T* items, size_t count) {
    if (count > 0) bytes_.append(reinterpret_cast<const char*>(items), count * sizeof(T));
    bytes_.resize(Padded(bytes_.size()));
  }
  template <class T>
  void Put(const T& item) {
    PutArray(&item, 1);
  }
  template <class Container>
  void PutAll(const Container& items) {
    PutArray(items.data(), items.size());
  }
  void PutText(const std::string& text) {
    Put<uint64_t>(text.size());
    PutAll(text);
  }
  std::string Finish(Checksum checksum) {
    Put<uint64_t>(checksum(bytes_.data(), bytes_.size()));
    return std::move(bytes_);
  }

 private:
  std::string bytes_;
};

void DecodeOrigin(Decoder& in, Frame* frame) {
  frame->name = in.GetText();
  Origin& origin = frame->origin;
  frame->width = origin.width = in.Get();
  origin.seed = in.Get();
  origin.by_remainder = in.Get() != 0;
  const uint64_t rows = in.Get();
  const float* sample = in.GetArray<float>(rows, origin.width);
  origin.sample.assign(sample, sample + rows * origin.width);
  origin.Validate();
}

void DecodeDelta(Decoder& in, Frame* frame) {
  frame->name = in.GetText();
  frame->width = in.Get();
  frame->parent = {in.Get(), in.GetText(), in.GetText()};
  frame->all_cells = in.Get() != 0;
  // A parent lies beside its delta.
  const std::string& file = frame->parent.file;
  if (file.empty() || file.find_first_of({'/', '\0'}) != file.npos) FailMalformed();
}

void DecodeProgress(Decoder& in, size_t width, Progress* progress) {
  progress->clock = in.Get<int64_t>();
  progress->beta_powers = in.Get<std::array<double, 2>>();
  progress->optimizer = in.GetText();
  for (uint64_t left = in.Get(); left > 0 && progress->slots.size() <= kMaxSlots; --left) {
    progress->slots.push_back({in.GetText(), in.Get(), in.Get<float>()});
  }
  progress->Validate(width);
}

void DecodeCells(Decoder& in, Cells* cells) {
  cells->blocks = in.Get();
  cells->cell_bytes = in.Get();
  cells->count = in.Get();
  if (cells->blocks > Bloom::kMostBlocks || cells->cell_bytes > 4) FailMalformed();
  cells->numbers = in.GetArray<uint64_t>(cells->count);
  cells->data = in.GetArray<char>(cells->count, kBlockCells * cells->cell_bytes);
  const auto is_outside = [&](uint64_t number) { return number >= cells->blocks << kBucketBits; };
  if (std::any_of(cells->numbers, cells->numbers + cells->count, is_outside)) FailMalformed();
}

const float* Unpack(Decoder& in, Frame* frame) {
  const RowCodec codec(frame->width, frame->link_type);
  const char* packed = in.GetArray<char>(frame->rows.count, codec.bytes());
  frame->unpacked = Scratch<float>(frame->rows.count * frame->width);
  for (size_t i = 0; i < frame->rows.count; ++i) {
    codec.Decode(packed + i * codec.bytes(), &frame->unpacked[i * frame->width]);
  }
  return frame->unpacked.data();
}

void DecodeChunk(Decoder& in, bool packed, Frame* frame) {
  frame->first_hash = in.Get();
  frame->last_hash = in.Get();
  frame->width = in.Get();
  ValidateWidth(frame->width);
  DecodeProgress(in, frame->width, &frame->progress);

  Rows &rows = frame->rows, &linked = frame->linked;
  rows.count = in.Get();
  rows.waiting = in.Get();
  linked.count = in.Get();
  frame->removed.count = in.Get();
  const bool counted = in.Get() != 0;
  const uint64_t link_type = in.Get();
  if (link_type > 3 || frame->first_hash > frame->last_hash) FailMalformed();
  frame->link_type = static_cast<RowType>(link_type);
  const auto get_column = [&](const int64_t* Rows::*column) {
    rows.*column = in.GetArray<int64_t>(rows.count);
    in.GetArray<int64_t>(rows.waiting);
    linked.*column = in.GetArray<int64_t>(linked.count);
  };
  get_column(&Rows::keys);
  if (counted) get_column(&Rows::frequencies);
  if (counted) get_column(&Rows::versions);
  rows.values = packed ? Unpack(in, frame) : in.GetArray<float>(rows.count, frame->width);
  rows.slots = in.GetArray<float>(rows.count, TotalWidth(frame->progress.slots));
  frame->links = in.GetArray<Link>(linked.count);
  frame->removed.keys = in.GetArray<int64_t>(frame->removed.count);
  DecodeCells(in, &frame->cells);
}

}  // namespace

std::string EncodeOrigin(const std::string& name, const Origin& origin, uint64_t stream_id,
                         Checksum checksum) {
  Encoder out(Frame::kOrigin, stream_id, origin.sample.size() * sizeof(float));
  out.PutText(name);
  out.Put<uint64_t>(origin.width);
  out.Put(origin.seed);
  out.Put<uint64_t>(origin.by_remainder);
  out.Put<uint64_t>(origin.sample.size() / origin.width);
  out.PutAll(origin.sample);
  return out.Finish(checksum);
}

std::string EncodeDelta(const std::string& name, size_t width, const Changes& changes,
                        uint64_t stream_id, Checksum checksum) {
  Encoder out(Frame::kDelta, stream_id, 0);
  out.PutText(name);
  out.Put<uint64_t>(width);
  out.Put(changes.parent.stream_id);
  out.PutText(changes.parent.file);
  out.PutText(changes.parent.key);
  out.Put<uint64_t>(changes.all_cells);
  return out.Finish(checksum);
}

std::string EncodeChunk(const Chunk& chunk, size_t width, uint64_t stream_id, Checksum checksum) {
  const RowCodec codec(width, chunk.value_type);
  const size_t value_bytes = chunk.count * codec.bytes();
  const size_t words = 3 * chunk.keys.size() + chunk.links.size() + chunk.removed.size() +
                       chunk.block_numbers.size();
  Encoder out(codec.is_float() ? uint16_t{Frame::kRows} : kPackedRows, stream_id,
              value_bytes + chunk.slots.size() * sizeof(float) + 8 * words + chunk.cells.size());
  out.Put(std::array<uint64_t, 3>{chunk.first_hash, chunk.last_hash, width});
  out.Put(chunk.progress.clock);
  out.Put(chunk.progress.beta_powers);
  out.PutText(chunk.progress.optimizer);
  out.Put<uint64_t>(chunk.progress.slots.size());
  for (const Slot& slot : chunk.progress.slots) {
    out.PutText(slot.name);
    out.Put<uint64_t>(slot.width);
    out.Put(slot.initial);
  }
  out.Put(std::array<uint64_t, 6>{
      chunk.count, chunk.waiting, chunk.links.size(), chunk.removed.size(),
      !chunk.frequencies.empty(),
      static_cast<uint64_t>(codec.is_float() ? chunk.link_type : chunk.value_type)});
  out.PutAll(chunk.keys);
  out.PutAll(chunk.frequencies);
  out.PutAll(chunk.versions);
  if (codec.is_float()) {
    out.PutAll(chunk.values);
  } else {
    const Scratch<char> packed(value_bytes);
    codec.EncodeRows(chunk.values.data(), chunk.count, packed.data());
    out.PutArray(packed.data(), value_bytes);
  }
  out.PutAll(chunk.slots);
  out.PutAll(chunk.links);
  out.PutAll(chunk.removed);
  out.Put(std::array<uint64_t, 3>{chunk.cell_blocks, chunk.cell_bytes, chunk.block_numbers.size()});
  out.PutAll(chunk.block_numbers);
  out.PutAll(chunk.cells);
  return out.Finish(checksum);
}

Buckets BucketsOfFrame(std::string_view start) {
  struct {
    Preamble preamble;
    uint64_t first_hash, last_hash;
  } head = {};
  static_assert(sizeof(head) == kFrameStartBytes);
  start.copy(reinterpret_cast<char*>(&head), sizeof(head));
  const bool has_rows = head.preamble.kind == Frame::kRows || head.preamble.kind == kPackedRows;
  return has_rows ? BucketsOf(head.first_hash, head.last_hash) : ~Buckets();
}

Frame::Frame(std::string_view bytes, Checksum checksum) {
  Preamble preamble = {};
  uint64_t saved_checksum;
  if (bytes.size() >= sizeof(preamble) + sizeof(saved_checksum)) {
    std::memcpy(&preamble, bytes.data(), sizeof(preamble));
  }
  if (preamble.magic != kMagic) Fail(Fault::kDamaged, "the data is not a saved table.");
  if (reinterpret_cast<uintptr_t>(bytes.data()) % 8 != 0) {
    Fail(Fault::kBadInput, "a frame must be aligned to eight bytes.");
  }
  bytes.remove_suffix(sizeof(saved_checksum));
  std::memcpy(&saved_checksum, bytes.data() + bytes.size(), sizeof(saved_checksum));
  if (bytes.size() % 8 != 0 || saved_checksum != checksum(bytes.data(), bytes.size())) {
    Fail(Fault::kDamaged, "the saved table is damaged: a checksum does not match.");
  }
  if (preamble.version > kFormatVersion) {
    Fail(Fault::kWrongState, "the table was saved in format version ", preamble.version,
         ", and this release reads up to version ", kFormatVersion, ". Upgrade tf_embedvar.");
  }
  stream_id = preamble.stream_id;
  Decoder in(bytes.substr(sizeof(preamble)));
  const bool packed = preamble.kind == kPackedRows;
  kind = packed ? kRows : static_cast<Kind>(preamble.kind);
  if (kind == kOrigin) DecodeOrigin(in, this);
  if (kind == kRows) DecodeChunk(in, packed, this);
  if (kind == kDelta) DecodeDelta(in, this);
  if (width == 0 || stream_id == 0 || !in.done()) FailMalformed();
}

}  // namespace embedvar
