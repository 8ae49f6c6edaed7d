#include "core/optimizer.h"

#include <cmath>

#include "core/error.h"

namespace embedvar {
namespace {

template <template <bool> class Kind, class... Values>
Rule Choose(bool option, Values... values) {
  if (option) return Kind<true>{values...};
  return Kind<false>{values...};
}

}  // namespace

double Optimizer::Setting(const char* setting) const {
  const auto found = settings.find(setting);
  if (found == settings.end()) Fail(Fault::kBadInput, name, " needs the setting `", setting, "`.");
  return found->second;
}

std::vector<Slot> Optimizer::Slots(size_t width) const {
  const Slot momentum{"momentum", width, 0}, velocity{"velocity", width, 0};
  const auto accumulator = [&](size_t columns) {
    return Slot{"accumulator", columns, static_cast<float>(Setting("initial_accumulator_value"))};
  };
  if (name == "SGD") return Setting("momentum") == 0 ? std::vector<Slot>{} : std::vector{momentum};
  if (name == "Adagrad") return {accumulator(width)};
  if (name == "RowWiseAdagrad") return {accumulator(1)};
  if (name == "AdagradDecay") return {accumulator(width), {"accumulator_decay_power", 1, 0}};
  if (name == "Ftrl" || name == "GroupFtrl") return {accumulator(width), {"linear", width, 0}};
  if (name == "AdamAsync") return {momentum, velocity};
  if (name == "Adam" || name == "AdamW") {
    if (Setting("amsgrad") == 0) return {momentum, velocity};
    return {momentum, velocity, {"velocity_hat", width, 0}};
  }
  Fail(Fault::kBadInput, "there is no optimizer called '", name, "'.");
}

bool IsPerRow(const std::string& optimizer, const Slot& slot) {
  return optimizer == "RowWiseAdagrad" || slot.name == "accumulator_decay_power";
}

Rule Optimizer::NextRule(Progress* progress, bool has_keys) const {
  const float rate = learning_rate;
  const auto get = [&](const char* setting) { return static_cast<float>(Setting(setting)); };
  const auto one_minus = [&](const char* setting) {
    return static_cast<float>(1 - Setting(setting));
  };
  const auto adam = [&](bool amsgrad, float corrected_rate) {
    return Choose<rules::Adam>(amsgrad, corrected_rate, one_minus("beta_1"), one_minus("beta_2"),
                               get("epsilon"));
  };

  if (name == "SGD") {
    if (Setting("momentum") == 0) return rules::Sgd{rate};
    return Choose<rules::Momentum>(Setting("nesterov") != 0, rate, get("momentum"));
  }
  if (name == "Adagrad") return rules::Adagrad{rate, get("epsilon")};
  if (name == "RowWiseAdagrad") return rules::RowWiseAdagrad{rate, get("epsilon")};
  if (name == "AdagradDecay") {
    const double periods = std::floor((progress->clock + 1) / Setting("accumulator_decay_step"));
    return rules::AdagradDecay{rate, get("accumulator_decay_rate"),
                               get("initial_accumulator_value"), static_cast<float>(periods)};
  }
  if (name == "Adam" || name == "AdamW") {
    const float step = static_cast<float>(iterations) + 1;
    return adam(Setting("amsgrad") != 0, rate * std::sqrt(1 - std::pow(get("beta_2"), step)) /
                                             (1 - std::pow(get("beta_1"), step)));
  }
  if (name == "AdamAsync") {
    if (Setting("apply_sparse_rmsprop") != 0) {
      return rules::RmsProp{rate, get("beta_1"), get("beta_2"), one_minus("beta_2"),
                            get("epsilon")};
    }
    auto& powers = progress->beta_powers;
    const std::array next = {powers[0] * Setting("beta_1"), powers[1] * Setting("beta_2")};
    if (has_keys) powers = next;
    return adam(false, rate * std::sqrt(1 - next[1]) / (1 - next[0]));
  }
  const rules::FtrlSettings ftrl{rate, -get("learning_rate_power"),
                                 get("l1_regularization_strength"),
                                 get("l2_regularization_strength") + get("beta") / (2 * rate),
                                 get("l2_shrinkage_regularization_strength")};
  const bool root = ftrl.power == 0.5f;
  return name == "Ftrl" ? Choose<rules::Ftrl>(root, ftrl) : Choose<rules::GroupFtrl>(root, ftrl);
}

}  // namespace embedvar
