#include "core/update.h"

#include <algorithm>
#include <atomic>
#include <deque>

#include "core/error.h"
#include "core/simd.h"

namespace embedvar {
namespace {

constexpr size_t kCostPerFloat = 4;  // of a packet: each is read, and rows and slots rewritten
constexpr size_t kPadding = 32;      // references past the end, for prefetching

// An element that is not finite stays so, for the key to be skipped.
void ScaleAndClip(const float* from, size_t size, float scale, float clip_value, float* to) {
  const float bound = clip_value > 0 ? clip_value : INFINITY;
  Vectorized([=] {
    Columns{size}.ForEach([=](size_t j) {
      const float scaled = from[j] * scale, capped = scaled > bound ? bound : scaled;
      to[j] = (capped < -bound ? -bound : capped) + scaled * 0.0f;
    });
  });
}

}  // namespace

Table::Update::Update(TableStep* step)
    : step_(*step), table_(*step->table), lock_(table_.LockToWrite()) {}

void Table::Update::Prepare(const Optimizer& optimizer, Workers workers) {
  const size_t width = table_.width_;
  gradient_ = merged_.emplace(step_.packets, step_.packet_rows, width, workers).gradient();
  PlanProgress(optimizer);

  const size_t count = gradient_.count;
  const bool adjust = step_.scale != 1 || step_.clip_value > 0;
  if (adjust) adjusted_ = Scratch<float>(count * width);
  refs_ = Scratch<Ref>(count + kPadding);
  std::fill_n(refs_.data() + count, kPadding, kAbsent);
  workers.ForRanges(count, Workers::kKeyCost + adjust * width, [&](size_t begin, size_t end) {
    table_.index_.Find(gradient_.keys + begin, end - begin, refs_.data() + begin);
    if (!adjust) return;
    ScaleAndClip(gradient_.values + begin * width, (end - begin) * width, step_.scale,
                 step_.clip_value, adjusted_.data() + begin * width);
  });
  if (adjust) gradient_.values = adjusted_.data();
  PlanNewKeys();
  PlanSlots();
}

void Table::Update::PlanProgress(const Optimizer& optimizer) {
  const Progress& before = table_.progress_;
  std::vector<uint64_t>& trained_by = table_.trained_by_;
  const bool known = std::count(trained_by.begin(), trained_by.end(), optimizer.identity) > 0;
  const bool same_class = optimizer.name == before.optimizer;
  if (known && !same_class && !before.optimizer.empty()) {
    Fail(Fault::kWrongState, "its ", optimizer.name, " slots were replaced when ", before.optimizer,
         " trained it. Train a table with one optimizer class at a time, or make a new ",
         optimizer.name, " to start its slots afresh.");
  }
  if (!known) {
    trained_by.reserve(trained_by.size() + 1);
    newcomer_ = optimizer.identity;
  }
  progress_ = {before.clock, optimizer.name, optimizer.Slots(table_.width_)};
  if (same_class) progress_.beta_powers = before.beta_powers;
  rule_ = optimizer.NextRule(&progress_, gradient_.count > 0);
  decay_ = step_.weight_decay * optimizer.learning_rate;
}

void Table::Update::PlanNewKeys() {
  const Columns columns{table_.width_};
  const size_t absent = std::count(refs_.data(), refs_.data() + gradient_.count, kAbsent);
  if (absent == 0) return;
  new_keys_.reserve(absent);
  new_positions_.reserve(absent);
  Vectorized([&] {
    for (size_t i = 0; i < gradient_.count; ++i) {
      if (refs_[i] != kAbsent || !columns.AllFinite(gradient_.values + i * columns.width)) continue;
      new_keys_.push_back(gradient_.keys[i]);
      new_positions_.push_back(i);
    }
  });
  new_refs_ = Scratch<Ref>(new_keys_.size());
  table_.index_.Reserve(new_keys_.data(), new_keys_.size());
  table_.store_.Reserve(new_keys_.size());
}

void Table::Update::PlanSlots() {
  new_slots_ = table_.PrepareSlots(progress_);
  if (new_keys_.empty()) return;
  fresh_slots_.resize(TotalWidth(progress_.slots));
  SlotMap({}, progress_.slots)(nullptr, fresh_slots_.data());
}

void Table::Update::AddNewKeys(Workers workers) {
  RowStore& store = table_.store_;
  const size_t count = new_keys_.size();
  for (size_t k = 0; k < count; ++k) refs_[new_positions_[k]] = new_refs_[k] = store.Add();
  table_.index_.Insert(new_keys_.data(), count, new_refs_.data());
  const InitialRows initial = table_.origin_.initial_rows();
  const Columns slot_columns{fresh_slots_.size()};
  workers.ForRanges(count, table_.width_ + slot_columns.width, [&](size_t begin, size_t end) {
    Vectorized([&] {
      for (size_t k = begin; k < end; ++k) {
        initial.Fill(new_keys_[k], store.values(new_refs_[k]));
        slot_columns.Copy(fresh_slots_.data(), store.slots(new_refs_[k]));
        store.usage(new_refs_[k]) = {0, kNeverTrained};
      }
    });
  });
}

// Returns the number of keys skipped.
template <class Formula>
size_t Table::Update::Train(Formula formula, size_t begin, size_t end) const {
  size_t skipped = 0;
  Vectorized(table_.width_, [&, formula, begin, end](size_t width) {
    // Copies, which the compiler can keep in registers across the stores to rows.
    const size_t slot_width = table_.store_.slot_width();
    float* const values = table_.store_.values(0);
    float* const slots = table_.store_.slots(0);
    Usage* const usage = &table_.store_.usage(0);
    const Ref* const refs = refs_.data();
    const Gradient gradient = gradient_;
    const int64_t clock = progress_.clock;
    const float decay = decay_;

    const Columns columns{width};
    const Prefetcher prefetch_values(width * sizeof(float)),
        prefetch_slots(slot_width * sizeof(float));
    const auto prefetch = [&](Ref row) {
      prefetch_values(values + row * width);
      prefetch_slots(slots + row * slot_width);
      Prefetch(usage + row);
    };
    const size_t ahead = Lookahead((width + slot_width) * sizeof(float) + kCacheLine);
    for (size_t i = begin; i < begin + ahead; ++i) prefetch(refs[i]);
    for (size_t i = begin; i < end; ++i) {
      prefetch(refs[i + ahead]);
      const float* g = gradient.values + i * width;
      if (!columns.AllFinite(g)) {
        ++skipped;
        continue;
      }
      float* w = values + refs[i] * width;
      if (decay != 0) columns.ForEach([=](size_t j) { w[j] -= w[j] * decay; });
      formula(columns, g, w, slots + refs[i] * slot_width);
      usage[refs[i]].Count(gradient.occurrences[i], clock);
    }
  });
  return skipped;
}

void Table::Update::Commit(Workers workers) noexcept {
  if (new_slots_) table_.store_.CommitSlots(std::move(*new_slots_));
  if (newcomer_) table_.trained_by_.push_back(*newcomer_);
  if (!new_keys_.empty()) AddNewKeys(workers);

  std::atomic<int64_t> skipped = merged_->spoiled();
  const size_t cost = table_.width_ + table_.store_.slot_width() + Workers::kKeyCost;
  workers.ForRanges(gradient_.count, cost, [&](size_t begin, size_t end) {
    skipped += std::visit([&](auto formula) { return Train(formula, begin, end); }, rule_);
  });
  step_.first_non_finite = skipped > 0 && table_.non_finite_keys_ == 0;
  table_.non_finite_keys_ += skipped;
  progress_.clock = std::min(progress_.clock + 1, kMaxCount);
  table_.progress_ = std::move(progress_);
}

void ApplyStep(const Optimizer& optimizer, std::vector<TableStep>* steps, Workers workers) {
  // Every step locks tables in one order, so that two steps cannot wait for each other.
  std::vector<TableStep*> order;
  for (TableStep& step : *steps) order.push_back(&step);
  std::sort(order.begin(), order.end(),
            [](auto* a, auto* b) { return std::less()(a->table, b->table); });
  std::deque<Table::Update> updates;
  for (size_t k = 0; k < order.size(); ++k) {
    About(order[k]->table->name(), [&] {
      if (k > 0 && order[k - 1]->table == order[k]->table) {
        Fail(Fault::kBadInput, "it is listed twice in one step. Pass each variable once.");
      }
      updates.emplace_back(order[k]);
    });
  }

  std::vector<size_t> costs;
  for (const TableStep* step : order)
    costs.push_back(kCostPerFloat * step->packet_rows * kPacketWidth);
  workers.ForEachByCost(costs, [&](size_t k, Workers helpers) {
    About(order[k]->table->name(), [&] { updates[k].Prepare(optimizer, helpers); });
  });
  workers.ForEachByCost(costs, [&](size_t k, Workers helpers) { updates[k].Commit(helpers); });
}

}  // namespace embedvar
