// A row on disk: the key, the values padded to four bytes, the slots, and a checksum of all those.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

#include "core/checksum.h"

namespace embedvar::record {

constexpr size_t kKeyBytes = sizeof(int64_t), kChecksumBytes = sizeof(uint32_t);

// From the start of the values.
constexpr size_t SlotsOffset(size_t value_bytes) { return (value_bytes + 3) / 4 * 4; }

constexpr size_t Size(size_t value_bytes, size_t slot_width) {
  return kKeyBytes + SlotsOffset(value_bytes) + slot_width * sizeof(float) + kChecksumBytes;
}

inline int64_t KeyOf(const char* record) {
  int64_t key;
  std::memcpy(&key, record, kKeyBytes);
  return key;
}

inline void Seal(int64_t key, Checksum checksum, char* record, size_t size) {
  std::memcpy(record, &key, kKeyBytes);
  const uint32_t sum = checksum(record, size - kChecksumBytes);
  std::memcpy(record + size - kChecksumBytes, &sum, kChecksumBytes);
}

inline bool IsSound(std::string_view record, Checksum checksum) {
  const uint32_t sum = checksum(record.data(), record.size() - kChecksumBytes);
  return std::memcmp(record.end() - kChecksumBytes, &sum, kChecksumBytes) == 0;
}

}  // namespace embedvar::record
