#include "core/row_codec.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/hash.h"
#include "core/simd.h"

namespace embedvar {
namespace {

constexpr uint32_t kSign = 0x80000000, kInfinity = 0x7F800000;

uint32_t BitsOf(float value) { return __builtin_bit_cast(uint32_t, value); }
float FloatOf(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Each format maps a magnitude to its own bits followed by kSpare more, and its bits to a
// magnitude.

struct Float16 {
  static constexpr int kSpare = 13;
  static constexpr uint32_t kLargest = 0x477FE000, kHalfInfinity = 0x7C00;
  static constexpr uint32_t kRebias = 112 << 23, kLeastNormal = 113 << 23;

  static uint32_t Narrow(uint32_t bits) {
    const float scaled = FloatOf(bits < kLeastNormal ? bits : 0) * 0x1p37f;
    const int32_t subnormal = scaled;  // and what that cuts off must still break a tie
    return bits < kLeastNormal ? subnormal | (subnormal < scaled) : bits - kRebias;
  }
  static uint32_t Widen(uint32_t half) {
    const uint32_t normal = (half << kSpare) + (half >= kHalfInfinity ? 2 : 1) * kRebias;
    return half < 0x400 ? BitsOf(static_cast<int32_t>(half) * 0x1p-24f) : normal;
  }
};

struct Bfloat16 {
  static constexpr int kSpare = 16;
  static constexpr uint32_t kLargest = 0x7F7F0000, kHalfInfinity = 0x7F80;

  static uint32_t Narrow(uint32_t bits) { return bits; }
  static uint32_t Widen(uint32_t half) { return half << kSpare; }
};

// nudge(bits) is added before the spare bits are cut off.
template <class Half, class Nudge>
uint16_t Round(float value, const Nudge& nudge) {
  const uint32_t magnitude = BitsOf(value) & ~kSign;
  const uint32_t narrow = Half::Narrow(magnitude < Half::kLargest ? magnitude : Half::kLargest);
  const uint32_t finite = (narrow + nudge(narrow)) >> Half::kSpare;
  const uint32_t special = magnitude > kInfinity ? 0x7FFF : Half::kHalfInfinity;
  return (BitsOf(value) & kSign) >> 16 | (magnitude < kInfinity ? finite : special);
}

uint32_t Mix32(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  return (x ^ x >> 13) * 0xC2B2AE35;
}

}  // namespace

template <class Work>
void RowCodec::WithHalf(const Work& work) const {
  Vectorized([&] { type_ == RowType::kFloat16 ? work(Float16()) : work(Bfloat16()); });
}

void RowCodec::DecodeBytes(const char* stored, float* values) const {
  float scale;
  std::memcpy(&scale, stored + width_, sizeof(scale));
  Vectorized([=] {
    Columns{width_}.ForEach([=](size_t j) { values[j] = static_cast<int8_t>(stored[j]) * scale; });
  });
}

void RowCodec::EncodeBytes(const float* values, char* stored) const {
  float largest = 0;
  for (size_t j = 0; j < width_; ++j) largest = std::max(largest, std::abs(values[j]));
  // With its last bits clear, the scale times any byte is exact.
  const float scale = FloatOf(BitsOf(largest / 127) & ~0xFFu), divisor = scale > 0 ? scale : 1;
  Vectorized([=] {
    Columns{width_}.ForEach([=](size_t j) {
      stored[j] =
          static_cast<int8_t>(std::clamp(std::nearbyint(values[j] / divisor), -127.f, 127.f));
    });
  });
  std::memcpy(stored + width_, &scale, sizeof(scale));
}

void RowCodec::EncodeRows(const float* values, size_t count, char* stored) const {
  RequireInRange(values, count * width_);
  for (size_t i = 0; i < count; ++i) Encode(values + i * width_, stored + i * bytes());
}

void RowCodec::Decode(const char* stored, float* values) const {
  if (is_float()) return void(std::memcpy(values, stored, bytes()));
  if (type_ == RowType::kInt8) return DecodeBytes(stored, values);
  const uint16_t* halves = reinterpret_cast<const uint16_t*>(stored);
  WithHalf([=](auto half) {
    Columns{width_}.ForEach([=](size_t j) {
      const uint32_t bits = halves[j];
      values[j] = FloatOf((bits << 16 & kSign) | half.Widen(bits & 0x7FFF));
    });
  });
}

void RowCodec::Encode(const float* values, char* stored) const {
  if (is_float()) return void(std::memcpy(stored, values, bytes()));
  if (type_ == RowType::kInt8) return EncodeBytes(values, stored);
  uint16_t* halves = reinterpret_cast<uint16_t*>(stored);
  WithHalf([=](auto half) {
    using Half = decltype(half);
    const auto to_even = [](uint32_t bits) {
      return (1 << (Half::kSpare - 1)) - 1 + (bits >> Half::kSpare & 1);
    };
    Columns{width_}.ForEach([=](size_t j) { halves[j] = Round<Half>(values[j], to_even); });
  });
}

void RowCodec::EncodeUnbiased(const float* values, int64_t key, int64_t clock, char* stored) const {
  uint16_t* halves = reinterpret_cast<uint16_t*>(stored);
  const uint32_t seed = Mix(HashOf(key) + clock);
  WithHalf([=](auto half) {
    using Half = decltype(half);
    Columns{width_}.ForEach([=](size_t j) {
      const uint32_t noise = Mix32(seed + static_cast<uint32_t>(j) * 0x9E3779B9);
      halves[j] = Round<Half>(values[j], [=](uint32_t) { return noise >> (32 - Half::kSpare); });
    });
  });
}

void RowCodec::RequireInRange(const float* values, size_t count) const {
  for (size_t i = 0; type_ == RowType::kInt8 && i < count; ++i) {
    if (std::isfinite(values[i])) continue;
    Fail(Fault::kBadInput, "int8 holds only finite values. Remove the id. Received: ", values[i]);
  }
  for (size_t i = 0; type_ == RowType::kFloat16 && i < count; ++i) {
    if (std::isfinite(values[i]) && std::abs(values[i]) >= 65520) {
      Fail(Fault::kBadInput, "float16 holds values up to 65504. Use another `row_dtype`, or in ",
           "an export another `quantize`. Received: ", values[i]);
    }
  }
}

}  // namespace embedvar
