#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "core/rows.h"
#include "core/rules.h"

namespace embedvar {

using Rule = std::variant<rules::Sgd, rules::Momentum<false>, rules::Momentum<true>, rules::Adagrad,
                          rules::RowWiseAdagrad, rules::AdagradDecay, rules::Adam<false>,
                          rules::Adam<true>, rules::RmsProp, rules::Ftrl<false>, rules::Ftrl<true>,
                          rules::GroupFtrl<false>, rules::GroupFtrl<true>>;

// One step of one optimizer, as its Python object describes it.
struct Optimizer {
  std::string name;  // the class
  uint64_t identity = 0;
  std::map<std::string, double, std::less<>> settings;  // under Keras's argument names
  float learning_rate = 0;
  int64_t iterations = 0;

  // The slots that it keeps for a row of this width.
  std::vector<Slot> Slots(size_t width) const;

  // Returns the formula for a table's next step, and advances what `progress` keeps for it.
  Rule NextRule(Progress* progress, bool has_keys) const;

 private:
  double Setting(const char* setting) const;
};

// Whether a slot is one number for a whole row, which its width cannot tell when rows are one wide.
bool IsPerRow(const std::string& optimizer, const Slot& slot);

}  // namespace embedvar
