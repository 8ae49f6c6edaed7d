#include "core/checksum.h"

#include <cstring>

namespace embedvar {

#ifdef __x86_64__
namespace {

__attribute__((target("sse4.2"))) uint32_t WithSse42(const char* data, size_t size) {
  uint64_t crc = UINT32_MAX, word;
  for (; size >= sizeof(word); data += sizeof(word), size -= sizeof(word)) {
    std::memcpy(&word, data, sizeof(word));
    crc = __builtin_ia32_crc32di(crc, word);
  }
  for (; size > 0; --size) crc = __builtin_ia32_crc32qi(crc, *data++);
  return ~crc;
}

}  // namespace

Checksum FastestChecksum(Checksum portable) {
  return __builtin_cpu_supports("sse4.2") ? WithSse42 : portable;
}
#else
Checksum FastestChecksum(Checksum portable) { return portable; }
#endif

}  // namespace embedvar
