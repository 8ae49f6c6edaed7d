#include "core/stream.h"

#include <cstring>

#include "core/error.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are read in place");

namespace embedvar {
namespace {

constexpr uint32_t kMagic = 0x53525645;  // "EVRS"
constexpr uint16_t kFormatVersion = 1;
enum Kind : uint16_t { kOriginFrame = 1, kRowsFrame = 2 };

struct Preamble {
  uint32_t magic;
  uint16_t version, kind;
  uint64_t stream_id;
};

// Every field starts at a multiple of eight bytes.
size_t Padded(size_t bytes) { return (bytes + 7) / 8 * 8; }

[[noreturn]] void FailMalformed() {
  Fail(Fault::kDamaged, "a frame of the saved table is malformed.");
}

class Encoder {
 public:
  Encoder(Kind kind, uint64_t stream_id, size_t expected_bytes) {
    bytes_.reserve(expected_bytes + 1024);
    Put(Preamble{kMagic, kFormatVersion, kind, stream_id});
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
  void PutText(const std::string& text) {
    Put<uint64_t>(text.size());
    PutArray(text.data(), text.size());
  }
  std::string Finish(Checksum checksum) {
    Put<uint64_t>(checksum(bytes_.data(), bytes_.size()));
    return std::move(bytes_);
  }

 private:
  std::string bytes_;
};

class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  const T* GetArray(uint64_t count, uint64_t width = 1) {
    size_t bytes;
    if (__builtin_mul_overflow(count, width, &bytes) || bytes > rest_.size() / sizeof(T)) {
      Fail(Fault::kDamaged, "a frame of the saved table is shorter than it says.");
    }
    const T* items = reinterpret_cast<const T*>(rest_.data());
    rest_.remove_prefix(Padded(bytes * sizeof(T)));
    return items;
  }
  template <class T = uint64_t>
  T Get() {
    return *GetArray<T>(1);
  }
  std::string GetText() {
    const uint64_t size = Get();
    return {GetArray<char>(size), size};
  }
  bool done() const { return rest_.empty(); }

 private:
  std::string_view rest_;  // always a multiple of eight bytes
};

std::string EncodeOrigin(const std::string& name, const Origin& origin, uint64_t stream_id,
                         Checksum checksum) {
  Encoder out(kOriginFrame, stream_id, origin.sample.size() * sizeof(float));
  out.PutText(name);
  out.Put<uint64_t>(origin.width);
  out.Put(origin.seed);
  out.Put<uint64_t>(origin.by_remainder);
  out.Put<uint64_t>(origin.sample.size() / origin.width);
  out.PutArray(origin.sample.data(), origin.sample.size());
  return out.Finish(checksum);
}

void DecodeOrigin(Decoder& in, Frame* frame) {
  frame->name = in.GetText();
  Origin& origin = frame->origin.emplace();
  frame->width = origin.width = in.Get();
  origin.seed = in.Get();
  origin.by_remainder = in.Get() != 0;
  const uint64_t rows = in.Get();
  const float* sample = in.GetArray<float>(rows, origin.width);
  origin.sample.assign(sample, sample + rows * origin.width);
  origin.Validate();
}

std::string EncodeChunk(const Chunk& chunk, size_t width, uint64_t stream_id, Checksum checksum) {
  Encoder out(kRowsFrame, stream_id,
              (chunk.values.size() + chunk.slots.size()) * sizeof(float) +
                  3 * chunk.keys.size() * sizeof(int64_t) + chunk.cells.size());
  out.Put(chunk.first_hash);
  out.Put(chunk.last_hash);
  out.Put<uint64_t>(width);
  out.Put(chunk.progress.clock);
  out.Put(chunk.progress.beta_powers);
  out.PutText(chunk.progress.optimizer);
  out.Put<uint64_t>(chunk.progress.slots.size());
  for (const Slot& slot : chunk.progress.slots) {
    out.PutText(slot.name);
    out.Put<uint64_t>(slot.width);
    out.Put(slot.initial);
  }
  out.Put<uint64_t>(chunk.count);
  out.Put<uint64_t>(chunk.keys.size() - chunk.count);
  out.Put<uint64_t>(!chunk.frequencies.empty());
  for (const auto* array : {&chunk.keys, &chunk.frequencies, &chunk.versions}) {
    out.PutArray(array->data(), array->size());
  }
  for (const auto* array : {&chunk.values, &chunk.slots})
    out.PutArray(array->data(), array->size());
  out.Put<uint64_t>(chunk.cell_blocks);
  out.Put<uint64_t>(chunk.cell_bytes);
  out.PutArray(chunk.cells.data(), chunk.cells.size());
  return out.Finish(checksum);
}

void DecodeChunk(Decoder& in, Frame* frame) {
  frame->first_hash = in.Get();
  frame->last_hash = in.Get();
  frame->width = in.Get();
  Progress& progress = frame->progress;
  progress.clock = in.Get<int64_t>();
  progress.beta_powers = in.Get<std::array<double, 2>>();
  progress.optimizer = in.GetText();
  for (uint64_t left = in.Get(); left > 0 && progress.slots.size() <= kMaxSlots; --left) {
    progress.slots.push_back({in.GetText(), in.Get(), in.Get<float>()});
  }
  ValidateWidth(frame->width);
  progress.Validate(frame->width);

  Rows& rows = frame->rows;
  rows.count = in.Get();
  rows.waiting = in.Get();
  const bool counted = in.Get() != 0;
  rows.keys = in.GetArray<int64_t>(rows.count);
  in.GetArray<int64_t>(rows.waiting);
  if (counted) {
    rows.frequencies = in.GetArray<int64_t>(rows.count + rows.waiting);
    rows.versions = in.GetArray<int64_t>(rows.count + rows.waiting);
  }
  rows.values = in.GetArray<float>(rows.count, frame->width);
  rows.slots = in.GetArray<float>(rows.count, TotalWidth(progress.slots));

  Cells& cells = frame->cells;
  cells.blocks = in.Get();
  cells.cell_bytes = in.Get();
  if (cells.blocks > Bloom::kMostBlocks || cells.cell_bytes > 4 ||
      frame->first_hash > frame->last_hash) {
    FailMalformed();
  }
  const BucketRange buckets(frame->first_hash, frame->last_hash);
  cells.data = in.GetArray<char>(buckets.count, cells.bucket_bytes());
}

void Advance(uint64_t last_hash, Cursor* cursor) {
  cursor->next_hash = last_hash + 1;
  cursor->finished = last_hash == kLastHash;
}

}  // namespace

std::string ReadFrame(const Table& table, Table::Detail detail, size_t max_bytes, Checksum checksum,
                      Cursor* cursor) {
  if (cursor->stream_id == 0) {
    const auto [origin, generation] = table.ReadOrigin();
    *cursor = {RandomBits() | 1, generation, 0, false};
    return EncodeOrigin(table.name(), origin, cursor->stream_id, checksum);
  }
  const Chunk chunk = table.ReadChunk(cursor->generation, cursor->next_hash, max_bytes, detail);
  Advance(chunk.last_hash, cursor);
  return EncodeChunk(chunk, table.width(), cursor->stream_id, checksum);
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
  if (preamble.kind == kOriginFrame) DecodeOrigin(in, this);
  if (preamble.kind == kRowsFrame) DecodeChunk(in, this);
  if (width == 0 || !in.done()) FailMalformed();
}

void Restorer::Take(const Frame& frame) {
  if (cursor_.stream_id == 0 && frame.origin) {
    cursor_ = {frame.stream_id, table_->BeginRestore(*frame.origin), 0, false};
    return;
  }
  if (cursor_.stream_id == 0 || frame.stream_id != cursor_.stream_id || frame.origin ||
      cursor_.finished || frame.first_hash != cursor_.next_hash || frame.width != table_->width()) {
    Fail(Fault::kDamaged, "a frame of the saved table is missing, repeated or from another save.");
  }
  table_->RestoreChunk(cursor_.generation, frame.progress, frame.rows,
                       {frame.first_hash, frame.last_hash}, frame.cells);
  Advance(frame.last_hash, &cursor_);
}

void Restorer::Finish() {
  if (!cursor_.finished) Fail(Fault::kDamaged, "the saved table is missing or ends early.");
  table_->FinishRestore(cursor_.generation);
}

}  // namespace embedvar
