// Remembers what has changed in a table since each of its followers last saved it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace embedvar {

// Where a stream was saved: a checkpoint's name without its folder, and the table's key in it.
struct SavePoint {
  uint64_t stream_id = 0;
  std::string file, key;
};

struct Changes {
  SavePoint parent;
  std::vector<int64_t> keys;  // trained, written or removed; they may repeat
  bool all_cells = false;     // Bloom cells have fallen, and not only risen
  bool has_new_slots = false;
  uint64_t slot_changes = 0;  // of the table, when these were taken
};

class Followers {
 public:
  bool any() const { return !journals_.empty(); }
  size_t bytes() const;
  // A step need not note a key whose version is above this: an earlier step has.
  int64_t newest_clock() const { return newest_clock_; }

  // A follower is dropped once its journal would outgrow twice `table_size`, or memory runs out.
  // Its next save is then whole.
  void Note(int64_t key, size_t table_size) noexcept;
  void NoteFallenCells() noexcept;
  // A restore can repeat one change of the slots, from what they were and what they became.
  void NoteNewSlots() noexcept;
  bool CanRepeat(const Changes& changes) const {
    return changes.has_new_slots + slot_changes_ - changes.slot_changes <= 1;
  }

  // Starts a new journal, and returns the last one if it is complete.
  std::optional<Changes> Restart(uint64_t follower, SavePoint here, int64_t clock);
  void Drop(uint64_t follower) noexcept { journals_.erase(follower); }

 private:
  struct Journal : Changes {
    size_t next_purge = 1 << 16;
  };

  template <class Update>
  void KeepIf(const Update& update) noexcept;

  std::map<uint64_t, Journal> journals_;
  int64_t newest_clock_ = 0;
  uint64_t slot_changes_ = 0;
};

// Sorts by hash, and drops repeats.
void SortDistinct(std::vector<int64_t>* keys);

}  // namespace embedvar
