#pragma once

#include <cstddef>
#include <cstdint>

namespace embedvar {

// The host supplies it, on a CRC-32C for any processor.
using Checksum = uint32_t (*)(const char* data, size_t size);

// Returns the processor's own CRC-32C where it has the instruction, which is several times as fast.
Checksum FastestChecksum(Checksum portable);

}  // namespace embedvar
