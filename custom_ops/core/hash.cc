#include "core/hash.h"

#include <atomic>
#include <random>

namespace embedvar {

uint64_t RandomBits() {
  static std::atomic<uint64_t> state = [] {
    std::random_device device;
    return uint64_t{device()} << 32 | device();
  }();
  return Mix(state.fetch_add(0x9E3779B97F4A7C15u, std::memory_order_relaxed));
}

}  // namespace embedvar
