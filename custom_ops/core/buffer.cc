#include "core/buffer.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>

namespace embedvar {
namespace {

constexpr size_t kSmallestMapping = 128 << 10;
constexpr size_t kHugePage = 2 << 20;

// The thread sanitizer does not follow mremap, and reports races on the addresses it frees.
#ifdef __SANITIZE_THREAD__
constexpr bool kCanRemap = false;
#else
constexpr bool kCanRemap = true;
#endif

size_t RoundUp(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }
bool IsMapped(size_t bytes) { return bytes >= kSmallestMapping; }

// Returns null on failure. Huge pages need an aligned address, so this maps more and trims.
void* MapAligned(size_t bytes, int protection) {
  const size_t slack = bytes >= kHugePage ? kHugePage : 0;
  void* mapped = mmap(nullptr, bytes + slack, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  if (slack == 0) return mapped;
  char* start = static_cast<char*>(mapped);
  const size_t head = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  if (head > 0) munmap(start, head);
  munmap(start + head + bytes, slack - head);
  return start + head;
}

void* Remap(void* data, size_t old_bytes, size_t bytes) {
  void* moved = mremap(data, old_bytes, bytes, 0);
  if (moved != MAP_FAILED && old_bytes >= kHugePage) return moved;
  if (moved != MAP_FAILED) old_bytes = bytes;  // resized in place, but perhaps not aligned
  if (void* target = MapAligned(bytes, PROT_NONE)) {
    void* aligned = mremap(data, old_bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, target);
    if (aligned != MAP_FAILED) return aligned;
    munmap(target, bytes);
  }
  moved = mremap(data, old_bytes, bytes, MREMAP_MAYMOVE);
  return moved == MAP_FAILED ? nullptr : moved;
}

void* Allocate(size_t bytes) {
  if (IsMapped(bytes)) return MapAligned(bytes, PROT_READ | PROT_WRITE);
  void* data = std::aligned_alloc(kCacheLine, bytes);
  return data ? std::memset(data, 0, bytes) : nullptr;
}

void Free(void* data, size_t bytes) {
  if (IsMapped(bytes)) {
    munmap(data, bytes);
  } else {
    std::free(data);
  }
}

}  // namespace

Buffer::~Buffer() {
  if (!file_) Free(data_, size_);
  if (file_ && data_) munmap(data_, size_);
}

// The blocks are allocated now, because a full disk found by a store would kill the process.
void Buffer::ResizeFile(size_t bytes) {
  if (bytes == size_) return;
  const auto descriptor = file_->Open();
  int error = bytes > size_ ? posix_fallocate(*descriptor, size_, bytes - size_) : 0;
  if (error == 0) {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, *descriptor, 0);
    if (data == MAP_FAILED) {
      error = errno;
    } else {
      if (data_) munmap(data_, size_);
      data_ = data;
      size_ = bytes;
    }
  }
  if (ftruncate(*descriptor, size_) != 0 && error == 0) error = errno;
  if (error != 0) FailOnPath("resize", file_->path(), error);
}

void Buffer::Resize(size_t bytes) {
  if (bytes > SIZE_MAX / 2) throw std::bad_alloc();
  if (file_) return ResizeFile(RoundUp(std::max<size_t>(bytes, 1), getpagesize()));
  bytes = RoundUp(std::max<size_t>(bytes, 1), IsMapped(bytes) ? getpagesize() : kCacheLine);
  if (bytes == size_) return;
  const bool remap = kCanRemap && IsMapped(size_) && IsMapped(bytes);
  void* data = remap ? Remap(data_, size_, bytes) : Allocate(bytes);
  if (!data) throw std::bad_alloc();
  if (bytes >= kHugePage) madvise(data, bytes, MADV_HUGEPAGE);  // a hint: failure is harmless
  if (!remap && data_) {
    std::memcpy(data, data_, std::min(size_, bytes));
    Free(data_, size_);
  }
  data_ = data;
  size_ = bytes;
}

}  // namespace embedvar
