#pragma once

#include <cstddef>
#include <cstdint>

namespace embedvar {

// CRC-32C. The host supplies one for any processor.
using Checksum = uint32_t (*)(const char* data, size_t size);

// Returns the processor's own where it has the instruction, which is several times as fast.
Checksum FastestChecksum(Checksum portable);

}  // namespace embedvar
