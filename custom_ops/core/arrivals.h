// Admission: what one step does for those of its keys that have no row.
#pragma once

#include <vector>

#include "core/key_store.h"
#include "core/packet.h"
#include "core/workers.h"

namespace embedvar {

class Arrivals {
 public:
  // Decides, from the counts before this step, and changes nothing in the table. Sets the reference
  // of every key without a row to kAbsent.
  Arrivals(KeyStore* store, const Gradient& gradient, Ref* refs, Workers workers);

  size_t admitted() const { return admitted_.size(); }
  // After this, Commit cannot fail.
  void Reserve(const std::vector<Slot>& slots);
  // Counts the keys that must wait. Gives the others a fresh row, and sets their references.
  void Commit(const Origin& origin, int64_t clock, Workers workers) noexcept;

 private:
  struct Arrival {
    uint32_t position;
    Ref ref;        // kAbsent, or its entry as a waiting key
    int64_t count;  // before this step
  };

  int64_t KeyOf(const Arrival& arrival) const { return gradient_.keys[arrival.position]; }
  void ReadCounts(Arrival* arrivals, size_t count) const;
  void CountWaiting(int64_t clock) noexcept;
  void FillRows(const Origin& origin, size_t begin, size_t end) const noexcept;

  KeyStore& store_;
  const Gradient gradient_;
  Ref* const refs_;
  std::vector<Arrival> admitted_, waiting_;
  std::vector<float> fresh_slots_;
  Scratch<float> initial_rows_;  // for rows that are not stored as floats
};

}  // namespace embedvar
