// Every key of a table, and where its row is.
//
// The index gives a reference, whose top bits say which of three stores it belongs to: the rows in
// memory, the keys whose row is in the cold tier, or the keys that wait for admission.
#pragma once

#include <memory>
#include <optional>

#include "core/bloom.h"
#include "core/followers.h"
#include "core/index.h"
#include "core/options.h"
#include "core/row_codec.h"
#include "core/row_store.h"

namespace embedvar {

constexpr Ref kColdBase = Ref{2} << 30, kWaitingBase = Ref{3} << 30;

constexpr bool IsHot(Ref ref) { return static_cast<int32_t>(ref) > 0; }
constexpr bool IsCold(Ref ref) { return ref >> 30 == 2; }
constexpr bool IsWaiting(Ref ref) { return ref >> 30 == 3; }
constexpr bool HasRow(Ref ref) { return IsHot(ref) || IsCold(ref); }

class Tier;

class KeyStore {
 public:
  KeyStore(RowCodec codec, const Options& options, const std::vector<Slot>& slots);
  KeyStore(const KeyStore&) = delete;
  ~KeyStore();

  size_t row_count() const { return hot.size() + cold.size(); }
  size_t bytes() const;
  // Whether this is the child of a fork, and shares its files with the parent.
  bool inherited() const { return folder_ && !folder_->owned(); }

  RowStore& StoreOf(Ref ref) { return ref < kColdBase ? hot : IsCold(ref) ? cold : waiting; }
  Usage& usage(Ref ref) { return StoreOf(ref).usage(ref); }

  // Gives a key a new entry in `store`, with the usage of the one that it had, if any, and
  // undefined contents. The store must have room, and so must the index for an absent key.
  Ref Move(int64_t key, Ref from, RowStore* store) noexcept;
  void Erase(const int64_t* keys, size_t count) noexcept;
  // Gives back the memory of whatever is mostly vacant.
  void Shrink() noexcept;

  // Whoever changes what is kept for a key says so, but for Erase, which does it itself.
  void Note(int64_t key) noexcept {
    if (followers.any()) followers.Note(key, index.size());
  }

  // Whether L2Threshold would evict a row in memory. `scratch` has room for its values.
  bool IsWeak(Ref row, float* scratch) const;

  const RowCodec codec;
  const Options& options;
  Index index;
  RowStore hot, cold, waiting;
  std::optional<Bloom> bloom;
  std::unique_ptr<Tier> tier;
  Followers followers;

 private:
  void Release(int64_t key, Ref ref) noexcept;

  std::shared_ptr<Folder> folder_;  // one of those that it has files in
};

}  // namespace embedvar
