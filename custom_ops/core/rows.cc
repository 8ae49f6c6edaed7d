#include "core/rows.h"

#include <algorithm>

#include "core/error.h"

namespace embedvar {

bool SameSlot(const Slot& a, const Slot& b) { return a.name == b.name && a.width == b.width; }

bool SameLayout(const std::vector<Slot>& a, const std::vector<Slot>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), SameSlot);
}

size_t TotalWidth(const std::vector<Slot>& slots) {
  size_t width = 0;
  for (const Slot& slot : slots) width += slot.width;
  return width;
}

void ValidateWidth(size_t width) {
  if (width < 1 || width > kMaxWidth) {
    Fail(Fault::kBadInput, "the width must be from 1 to ", kMaxWidth, ". Received: ", width);
  }
}

void Origin::Validate() const {
  ValidateWidth(width);
  const size_t rows = sample.size() / width;
  if (sample.size() % width != 0 || (by_remainder ? rows < 1 : rows != InitialRows::kSampleRows)) {
    Fail(Fault::kBadInput, "an initial sample of ", sample.size(), " values does not fit width ",
         width, ".");
  }
}

void Progress::Validate(size_t width) const {
  if (clock < 0 || clock > kMaxCount) Fail(Fault::kBadInput, "clock ", clock, " is out of range.");
  if (slots.size() > kMaxSlots) {
    Fail(Fault::kBadInput, "a row has at most ", kMaxSlots, " slots. Received: ", slots.size());
  }
  for (auto slot = slots.begin(); slot != slots.end(); ++slot) {
    if (slot->width != 1 && slot->width != width) {
      Fail(Fault::kBadInput, "slot '", slot->name, "' must be 1 or ", width,
           " wide. Received: width ", slot->width);
    }
    if (std::any_of(slots.begin(), slot, [&](const Slot& s) { return s.name == slot->name; })) {
      Fail(Fault::kBadInput, "slot '", slot->name, "' is given twice.");
    }
  }
}

std::vector<Slot> KeptSlots(const Progress& before, const Progress& after) {
  const bool adopted = before.optimizer.empty() &&
                       std::is_permutation(before.slots.begin(), before.slots.end(),
                                           after.slots.begin(), after.slots.end(), SameSlot);
  return adopted || before.optimizer == after.optimizer ? before.slots : std::vector<Slot>{};
}

}  // namespace embedvar
