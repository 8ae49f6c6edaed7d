// Keeps a table's rows in memory within a budget, and the rest in a cold store.
//
// Rows are trained in memory only. One that came from the cold store keeps its record there until
// it changes, so that demoting an unchanged row writes nothing.
//
// Const methods may run together. Those that throw lose no row.
#pragma once

#include <memory>
#include <vector>

#include "core/cold_store.h"
#include "core/key_store.h"

namespace embedvar {

class Tier {
 public:
  struct HotNote {
    int64_t key;
    Place copy;        // its record, while the row is unchanged
    uint32_t touched;  // `now_` at its last use, plus 1 if that was a lookup
  };
  // A cold row cannot change, so L2Threshold's verdict on it is known without reading it.
  struct ColdNote {
    Place place : 31;
    uint32_t weak : 1;
  };

  // Copies of the cold rows of a batch, each once.
  class Fetched {
   public:
    struct Use {
      uint32_t position, number;  // in the batch, and among these rows
    };
    const std::vector<Use>& uses() const { return uses_; }
    size_t count() const { return addresses_.size(); }
    char* values(size_t number) const { return rows_.data() + number * stride_; }
    float* slots(size_t number) const {
      return reinterpret_cast<float*>(values(number) + slots_offset_);
    }

   private:
    friend class Tier;
    std::vector<Use> uses_;
    std::vector<Address> addresses_;
    Scratch<char> rows_;
    size_t stride_ = 0, slots_offset_ = 0, layout_ = 0;
  };

  Tier(KeyStore* keys, const std::vector<Slot>& slots);

  size_t disk_bytes() const { return store_->bytes(); }

  // For lookups: Touch and Fetch share the table with other readers, and Offer follows alone.
  void Touch(const Ref* refs, size_t count) const;
  Fetched Fetch(const int64_t* keys, const Ref* refs, size_t count) const;
  // Where a cold row is, if that is in a sealed file and with the current slots.
  std::optional<Location> Locate(Ref ref) const;
  // Takes in those of the rows that fit and have not changed since.
  void Offer(const Fetched& fetched);

  // For writers. Brings the batch's cold rows into memory, updates `refs`, and makes room for
  // `more` rows. A batch that is larger than the budget exceeds it until Tidy.
  void Bring(const int64_t* keys, Ref* refs, size_t count, size_t more);
  // Demotes rows that are not in the batch.
  void MakeRoomBeside(const Ref* refs, size_t count, size_t more);
  void MarkChanged(const Ref* refs, size_t count) noexcept;
  // Returns to the budgets for memory and disk. References to rows do not survive it.
  void Tidy();

  // For KeyStore: a key has a new row in memory, or has lost its row.
  void Welcome(int64_t key, Ref row) noexcept { hot_note(row) = {key, kNowhere, now_}; }
  void Forget(int64_t key, Ref ref) noexcept;

  // Records keep the slots that they were written with, and are converted when read.
  struct Layout {
    size_t record_size;
    SlotMap to_current;
  };
  std::vector<Layout> PrepareSlots(const SlotMap& map, const std::vector<Slot>& slots) const;
  void CommitSlots(std::vector<Layout> layouts) noexcept { layouts_ = std::move(layouts); }

 private:
  HotNote& hot_note(Ref row) const { return keys_.hot.note<HotNote>(row); }
  ColdNote& cold_note(Ref ref) const { return keys_.cold.note<ColdNote>(ref); }
  size_t capacity() const;
  size_t slots_offset() const;
  void Stamp(const Ref* refs, size_t count, uint32_t stamp) const;
  void Advance(size_t arrivals) { now_ += 2 * (arrivals + 1); }

  std::vector<Ref> Adopt(const Fetched& fetched, size_t count);
  void MakeRoom(size_t incoming);
  uint64_t Rank(Ref row, uint32_t patience) const;
  std::vector<Ref> Lowest(size_t wanted, size_t window);
  void Demote(std::vector<Ref> rows);
  template <class Fill, class Written>
  void Write(size_t count, const Fill& fill, const Written& written);
  void Compact();
  void Rewrite(const std::vector<Address>& addresses);

  KeyStore& keys_;
  const Storage& settings_;
  std::unique_ptr<ColdStore> store_;
  std::vector<Layout> layouts_;  // the last is the current one
  uint32_t now_ = 0;             // twice the rows that have come into memory; it wraps round
  Ref hand_ = 1;                 // where the next search for rows to demote starts
  size_t owed_bytes_ = 0;        // of compaction, to keep up with what was written
};

}  // namespace embedvar
