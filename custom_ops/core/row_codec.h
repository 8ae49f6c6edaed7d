// Turns a row's values into the type that they are stored in, and back.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/options.h"

namespace embedvar {

class RowCodec {
 public:
  RowCodec(size_t width, RowType type) : width_(width), type_(type) {}

  size_t width() const { return width_; }
  bool is_float() const { return type_ == RowType::kFloat32; }
  size_t bytes() const {
    if (type_ == RowType::kInt8) return width_ + sizeof(float);  // the scale comes last
    return width_ * (is_float() ? sizeof(float) : sizeof(uint16_t));
  }

  void Decode(const char* stored, float* values) const;
  // Rounds to the nearest. What has been decoded encodes to the same bytes again.
  void Encode(const float* values, char* stored) const;
  void EncodeRows(const float* values, size_t count, char* stored) const;
  // Rounds up or down with the odds that leave no bias, so that small updates add up. The key and
  // the clock decide which, and so a run can be repeated.
  void EncodeUnbiased(const float* values, int64_t key, int64_t clock, char* stored) const;

  // Both encodings turn a finite value that is too large into the largest. This refuses one, and
  // under kInt8 any that is not finite.
  void RequireInRange(const float* values, size_t count) const;

 private:
  template <class Work>
  void WithHalf(const Work& work) const;
  void DecodeBytes(const char* stored, float* values) const;
  void EncodeBytes(const float* values, char* stored) const;

  size_t width_;
  RowType type_;
};

}  // namespace embedvar
