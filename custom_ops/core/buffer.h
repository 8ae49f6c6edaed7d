#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

#include "core/files.h"

namespace embedvar {

constexpr size_t kCacheLine = 64;

// Long-lived memory that starts as zeros and is aligned to a cache line.
//
// A small buffer is on the heap. A large one is a mapping of its own: it grows without a copy,
// costs only the pages that were touched, uses huge pages, and goes back to the system when freed.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t bytes) { Resize(bytes); }
  // Backed by a new file in the folder, if there is one.
  explicit Buffer(const std::shared_ptr<Folder>& folder)
      : file_(folder ? std::make_unique<File>(folder, Folder::Kind::kMapping) : nullptr) {}
  Buffer(Buffer&& other) noexcept { Swap(other); }
  Buffer& operator=(Buffer other) noexcept {
    Swap(other);
    return *this;
  }
  ~Buffer();

  // Keeps the leading bytes, possibly at a new address. Changes nothing if it throws.
  void Resize(size_t bytes);

  size_t size() const { return size_; }
  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void Swap(Buffer& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(file_, other.file_);
  }
  void ResizeFile(size_t bytes);

  void* data_ = nullptr;
  size_t size_ = 0;
  std::unique_ptr<File> file_;
};

// Short-lived memory that, unlike a std::vector, is not filled before use.
template <class T>
class Scratch {
  static_assert(std::is_trivial_v<T>);

 public:
  Scratch() = default;
  explicit Scratch(size_t count) : data_(new T[count]) {}
  T* data() const { return data_.get(); }
  T& operator[](size_t i) const { return data_[i]; }

 private:
  std::unique_ptr<T[]> data_;
};

}  // namespace embedvar
