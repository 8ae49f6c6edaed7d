// Cold rows in append-only files.
//
// Each segment owns a run of places, and is its records end to end. Only the newest is written to;
// once sealed, a file never changes. A segment is deleted when its last record is released.

#include <fcntl.h>
#include <sys/uio.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "core/buffer.h"
#include "core/cold_store.h"
#include "core/error.h"
#include "core/record.h"

namespace embedvar {
namespace {

constexpr size_t kLargestRead = 1 << 20;
constexpr size_t kLargestGap = 4096;  // cheaper to read through than to make another call

// Small enough that compacting one needs little room, and large enough that there are few.
size_t SegmentBytes(size_t store_bytes) {
  const size_t share = std::max(store_bytes / 12, std::min<size_t>(store_bytes / 3, 8 << 20));
  return std::clamp<size_t>(share, 64 << 10, 256 << 20);
}

struct Segment {
  Place first;
  uint32_t room, count = 0, live = 0;  // in records
  uint32_t layout;
  size_t record_size;
  std::unique_ptr<File> file;

  size_t bytes() const { return count * record_size; }
};

// One read, which covers the addresses from `begin` up to `end`.
struct Run {
  const Segment* segment;
  size_t begin, end, offset, size;
};

class SegmentStore : public ColdStore {
 public:
  explicit SegmentStore(std::shared_ptr<Folder> folder) : folder_(std::move(folder)) {}

  size_t bytes() const override { return bytes_; }

  std::pair<Place, size_t> Append(const Records& records) override {
    if (newest_ == kNowhere || Holding(newest_)->layout != records.layout) Begin(records);
    Segment& segment = *Holding(newest_);
    const size_t count = std::min<size_t>(records.count, segment.room - segment.count);
    segment.file->Write(segment.bytes(), records.data, count * records.size);
    next_ = segment.first + (segment.count += count);
    segment.live += count;
    bytes_ += count * records.size;
    if (segment.count == segment.room) newest_ = kNowhere;
    return {next_ - count, count};
  }

  // What the page cache holds is read at once. The rest is asked for together, so that the device
  // works on many reads at a time.
  void Read(const std::vector<Address>& addresses, const Visit& visit) const override {
    const std::vector<Run> runs = Plan(addresses);
    size_t largest = 0;
    for (const Run& run : runs) largest = std::max(largest, run.size);
    const Scratch<char> buffer(largest);
    const Segment* opened = nullptr;
    std::shared_ptr<Descriptor> descriptor;
    const auto open = [&](const Run& run) -> const Descriptor& {
      if (std::exchange(opened, run.segment) != run.segment) descriptor = opened->file->Open();
      return *descriptor;
    };
    const auto deliver = [&](const Run& run) {
      const size_t size = run.segment->record_size;
      for (size_t i = run.begin; i < run.end; ++i) {
        const char* record = &buffer[(addresses[i].place - addresses[run.begin].place) * size];
        if (!visit(i, run.segment->layout, {record, size})) FailDamaged(run.segment->file->path());
      }
    };

    std::vector<const Run*> slow;
    const auto read = [&](const Run& run) {
      run.segment->file->Read(open(run), run.offset, buffer.data(), run.size);
      deliver(run);
    };
    const bool wary = met_uncached_;
    for (size_t i = 0; i < runs.size(); ++i) {
      const Run& run = runs[i];
      const iovec target{buffer.data(), run.size};
      if (!wary && slow.empty() && i % 16 != 0) {  // a read that may wait costs less
        read(run);
      } else if (preadv2(open(run), &target, 1, run.offset, RWF_NOWAIT) == ssize_t(run.size)) {
        deliver(run);
      } else {
        posix_fadvise(*descriptor, run.offset, run.size, POSIX_FADV_WILLNEED);
        slow.push_back(&run);
      }
    }
    met_uncached_ = !slow.empty();
    for (const Run* run : slow) read(*run);
  }

  void Release(Address address) noexcept override {
    const auto segment = Holding(address.place);
    if (--segment->live == 0) Delete(segment);
  }

  std::optional<Location> Locate(Place place) const override {
    const Segment& segment = *(After(segments_, place) - 1);
    if (segment.first == newest_) return {};
    return Location{{segment.file->path(), segment.count, segment.record_size},
                    place - segment.first,
                    segment.layout};
  }

  size_t Compact(size_t allowed, const Move& move) override {
    if (bytes_ <= allowed || (victim_ == kNowhere && !ChooseVictim())) return 0;
    const Segment& segment = *Holding(victim_);
    // Every record has been offered, so one that is still wanted must have lost its key.
    if (moved_ == segment.count) FailDamaged(segment.file->path());
    const size_t size = segment.record_size;
    std::vector<Address> addresses(
        std::min<size_t>(segment.count - moved_, kLargestRead / size + 1));
    const Scratch<char> buffer(addresses.size() * size);
    segment.file->Read(*segment.file->Open(), moved_ * size, buffer.data(),
                       addresses.size() * size);
    for (size_t i = 0; i < addresses.size(); ++i) {
      addresses[i].key = record::KeyOf(&buffer[i * size]);
      addresses[i].place = segment.first + moved_ + i;
    }
    move(addresses);
    moved_ += addresses.size();
    return addresses.size() * size;
  }

 private:
  using Segments = std::vector<Segment>;  // sorted by their first place

  template <class List>
  static auto After(List& segments, Place place) -> decltype(segments.begin()) {
    auto after = segments.begin();  // a binary search without a branch to mispredict
    for (size_t left = segments.size(); left > 0; left /= 2) {
      after += (after[left / 2].first <= place) * ((left + 1) / 2);
    }
    return after;
  }
  Segments::iterator Holding(Place place) { return After(segments_, place) - 1; }

  // Starts a segment at the first free places from `next_` on.
  void Begin(const Records& records) {
    if (newest_ != kNowhere && Holding(newest_)->live == 0) Delete(Holding(newest_));
    for (size_t left = segments_.size() + 2; left > 0; --left) {
      const auto after = After(segments_, next_);
      if (after != segments_.begin()) next_ = std::max(next_, after[-1].first + after[-1].count);
      const Place end = after == segments_.end() ? kPlaceLimit : after->first;
      if (next_ < end) {
        const uint32_t room =
            std::min<size_t>(SegmentBytes(bytes_) / records.size + 1, end - next_);
        auto file = std::make_unique<File>(folder_, Folder::Kind::kSegment);
        segments_.insert(after, {next_, room, 0, 0, records.layout, records.size, std::move(file)});
        newest_ = next_;
        return;
      }
      if (end == kPlaceLimit) next_ = 1;
    }
    Fail(Fault::kExhausted, "'", folder_->path(), "' holds as many rows as one table's tier can.");
  }

  void Delete(Segments::iterator segment) noexcept {
    if (newest_ == segment->first) newest_ = kNowhere;
    if (victim_ == segment->first) victim_ = kNowhere;
    bytes_ -= segment->bytes();
    segments_.erase(segment);
  }

  // The emptiest segment, if at least a quarter of it is garbage.
  bool ChooseVictim() {
    double least = 0.75;
    for (const Segment& segment : segments_) {
      if (segment.live >= least * segment.count) continue;
      least = static_cast<double>(segment.live) / segment.count;
      victim_ = segment.first;
    }
    if (victim_ == newest_) newest_ = kNowhere;
    moved_ = 0;
    return victim_ != kNowhere;
  }

  std::vector<Run> Plan(const std::vector<Address>& addresses) const {
    std::vector<Run> runs;
    const Segment* segment = nullptr;
    for (size_t i = 0; i < addresses.size(); ++i) {
      const Place place = addresses[i].place;
      if (!segment || place >= segment->first + segment->count)
        segment = &After(segments_, place)[-1];
      const size_t offset = (place - segment->first) * segment->record_size;
      const bool joins = i > 0 && runs.back().segment == segment &&
                         runs.back().size < kLargestRead &&
                         offset <= runs.back().offset + runs.back().size + kLargestGap;
      Run& run = joins ? runs.back() : runs.emplace_back(Run{segment, i, i, offset, 0});
      run.end = i + 1;
      run.size = offset + segment->record_size - run.offset;
    }
    return runs;
  }

  const std::shared_ptr<Folder> folder_;
  Segments segments_;
  size_t bytes_ = 0;
  Place next_ = 1;
  // The first places of the segment being written and of the one being compacted.
  Place newest_ = kNowhere, victim_ = kNowhere;
  size_t moved_ = 0;  // of the victim's records
  mutable std::atomic<bool> met_uncached_ = false;
};

}  // namespace

std::unique_ptr<ColdStore> MakeSegmentStore(std::shared_ptr<Folder> folder) {
  return std::make_unique<SegmentStore>(std::move(folder));
}

void FailDamaged(const std::string& path) {
  Fail(Fault::kDamaged, "'", path, "' is damaged: a row does not match its checksum. Restore a ",
       "checkpoint.");
}

}  // namespace embedvar
