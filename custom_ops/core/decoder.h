// Reads the fields of a frame or a message in place, and checks their lengths.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/error.h"

namespace embedvar {

// Every field starts at a multiple of eight bytes.
constexpr size_t Padded(size_t bytes) { return (bytes + 7) / 8 * 8; }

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

}  // namespace embedvar
