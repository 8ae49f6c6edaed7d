// Where the rows that do not fit in memory are written. It sees them as records of bytes.
//
// Not thread-safe: Read may run beside itself, and the rest need the store to themselves.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "core/files.h"

namespace embedvar {

// Names a record. A number comes round again only after about 2^31 other records.
using Place = uint32_t;
constexpr Place kNowhere = 0, kPlaceLimit = Place{1} << 31;

struct Address {
  int64_t key;
  Place place;
};

// Records of one size, end to end. Each starts with its key.
struct Records {
  const char* data;
  size_t count, size;
  uint32_t layout;  // the caller's, and given back with each of them
};

// A file of records that will never change again.
struct SealedSegment {
  const std::string& path;
  size_t count, record_size;
};

struct Location {
  SealedSegment segment;
  uint32_t record, layout;
};

class ColdStore {
 public:
  // Takes (the number of the address, the layout, the record), and returns whether it is sound.
  using Visit = std::function<bool(size_t, uint32_t, std::string_view)>;
  using Move = std::function<void(const std::vector<Address>&)>;

  virtual ~ColdStore() = default;

  virtual size_t bytes() const = 0;

  // Writes at least one of the records, and returns the place of the first and how many follow in
  // order. Changes nothing if it throws.
  virtual std::pair<Place, size_t> Append(const Records& records) = 0;
  // The addresses are distinct and sorted by place.
  virtual void Read(const std::vector<Address>& addresses, const Visit& visit) const = 0;
  virtual void Release(Address address) noexcept = 0;
  virtual std::optional<Location> Locate(Place) const { return {}; }

  // If the store is larger than `allowed` and can shrink, gives `move` some addresses to write
  // again or release, unless they are released already. Returns the bytes that this covered.
  virtual size_t Compact(size_t allowed, const Move& move) = 0;
};

std::unique_ptr<ColdStore> MakeSegmentStore(std::shared_ptr<Folder> folder);
std::unique_ptr<ColdStore> MakeRocksStore(std::shared_ptr<Folder> folder);

[[noreturn]] void FailDamaged(const std::string& path);

}  // namespace embedvar
