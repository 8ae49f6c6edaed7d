#include "core/packet.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/simd.h"

namespace embedvar {
namespace {

using Piece __attribute__((may_alias)) = uint16_t;

struct Header {
  uint32_t mark, width, count, checksum;
};
constexpr uint32_t kMark = 0xE7B1D5A3;
constexpr int kUnitExponent = -60;

template <class T>
constexpr size_t kPieces = sizeof(T) / sizeof(Piece);

size_t RowsFor(size_t floats) { return (floats + kPacketWidth - 1) / kPacketWidth; }
size_t KeyRows(size_t count) { return RowsFor(count * (kPieces<int64_t> + kPieces<uint32_t>)); }

// Both return the sum of the pieces.
template <class T>
uint32_t Encode(const T* items, size_t count, float unit, float* out) {
  uint32_t sum = 0;
  Vectorized([&] {
    const Piece* pieces = reinterpret_cast<const Piece*>(items);
    const size_t size = count * kPieces<T>;
    uint32_t total = 0;
#pragma omp simd reduction(+ : total)
    for (size_t i = 0; i < size; ++i) {
      out[i] = pieces[i] * unit;
      total += pieces[i];
    }
    sum = total;
  });
  return sum;
}

template <class T>
uint32_t Decode(const float* in, size_t count, float unit, T* items) {
  uint32_t sum = 0;
  Vectorized([&] {
    Piece* pieces = reinterpret_cast<Piece*>(items);
    const size_t size = count * kPieces<T>;
    const float inverse = 1 / unit;
    uint32_t total = 0;
#pragma omp simd reduction(+ : total)
    for (size_t i = 0; i < size; ++i) {
      // Adding 2^23 rounds, and leaves the integer in the low bits. Unlike a cast, it is defined
      // for any input.
      const float shifted = in[i] * inverse + 0x1p23f;
      const uint32_t piece = __builtin_bit_cast(uint32_t, shifted) - 0x4B000000;
      pieces[i] = piece;
      total += piece;
    }
    sum = total;
  });
  return sum;
}

// NaN if a value is NaN.
float LargestMagnitude(const float* values, size_t count) {
  uint32_t bits = 0;
  Vectorized([&] {
    uint32_t most = 0;
#pragma omp simd reduction(max : most)
    for (size_t i = 0; i < count; ++i) {
      const uint32_t magnitude = __builtin_bit_cast(uint32_t, values[i]) & 0x7FFFFFFF;
      most = magnitude > most ? magnitude : most;
    }
    bits = most;
  });
  return __builtin_bit_cast(float, bits);
}

[[noreturn]] void FailUnreadable() {
  Fail(Fault::kBadInput, "its gradient was changed in a way that lost the ids. A table's gradient ",
       "may be multiplied by a number or clipped; it cannot be made dense, cast, or added to. ",
       "Pass it to the optimizer as the tape gave it, paired with its own variable.");
}

}  // namespace

PacketWriter::PacketWriter(size_t count, size_t width) : count_(count), width_(width) {}

size_t PacketWriter::rows() const { return 1 + KeyRows(count_) + RowsFor(count_ * width_); }

float* PacketWriter::values(float* packet) const {
  return packet + (1 + KeyRows(count_)) * kPacketWidth;
}

bool PacketWriter::Finish(const int64_t* keys, const uint32_t* occurrences, bool inspect,
                          float* packet) const {
  float* const sums = values(packet);
  const float largest = inspect ? LargestMagnitude(sums, count_ * width_) : 0;
  const bool finite = std::isfinite(largest);
  const float unit =
      std::ldexp(1.0f, kUnitExponent + (finite && largest > 1 ? std::ilogb(largest) : 0));

  float* const key_pieces = packet + kPacketWidth;
  float* const count_pieces = key_pieces + count_ * kPieces<int64_t>;
  const Header header{
      kMark, static_cast<uint32_t>(width_), static_cast<uint32_t>(count_),
      Encode(keys, count_, unit, key_pieces) + Encode(occurrences, count_, unit, count_pieces)};
  std::fill(count_pieces + count_ * kPieces<uint32_t>, sums, 0.0f);
  std::fill(sums + count_ * width_, packet + rows() * kPacketWidth, 0.0f);
  std::fill_n(packet, kPacketWidth, 0.0f);
  packet[0] = unit;
  Encode(&header, 1, unit, packet + 1);
  if (!finite) packet[kPacketWidth - 1] = NAN;
  return !finite;
}

PacketReader::PacketReader(const float* data, size_t rows, size_t width) {
  for (size_t row = 0; row < rows;) {
    const float* start = data + row * kPacketWidth;
    if (std::isnormal(start[0])) {
      row += ReadPacket(start, rows - row, width);
      continue;
    }
    for (size_t j = 0; j < kPacketWidth; ++j) {
      if (std::isnormal(start[j])) FailUnreadable();
      spoiled_ |= !std::isfinite(start[j]);
    }
    ++row;
  }
}

size_t PacketReader::ReadPacket(const float* packet, size_t rows_left, size_t width) {
  const float unit = packet[0];
  Header header;
  Decode(packet + 1, 1, unit, &header);
  if (header.mark != kMark) FailUnreadable();
  if (header.width != width) {
    Fail(Fault::kBadInput, "it has width ", width,
         " but was given the gradient of a table of width ", header.width,
         ". Pair each gradient with its own variable.");
  }
  const size_t count = header.count, rows = PacketWriter(count, width).rows();
  if (rows > rows_left) FailUnreadable();

  int64_t* keys = keys_.emplace_back(count).data();
  uint32_t* occurrences = occurrences_.emplace_back(count).data();
  const float* key_pieces = packet + kPacketWidth;
  const uint32_t checksum = Decode(key_pieces, count, unit, keys) +
                            Decode(key_pieces + count * kPieces<int64_t>, count, unit, occurrences);
  if (checksum != header.checksum) FailUnreadable();
  gradients_.push_back({count, keys, occurrences, key_pieces + KeyRows(count) * kPacketWidth});
  return rows;
}

}  // namespace embedvar
