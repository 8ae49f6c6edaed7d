#include "core/update.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <numeric>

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

bool SameInitials(const std::vector<Slot>& a, const std::vector<Slot>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const Slot& x, const Slot& y) { return x.initial == y.initial; });
}

}  // namespace

Table::Update::Update(TableStep* step)
    : step_(*step), table_(*step->table), lock_(table_.LockToWrite()), store_(*table_.keys_) {}

void Table::Update::Prepare(const Optimizer& optimizer, Workers workers) {
  const size_t width = table_.width();
  table_.RequireTrainable();
  const std::optional<ShardGradient>& of_shard = step_.of_shard;
  gradient_ = of_shard
                  ? of_shard->gradient
                  : merged_.emplace(step_.packets, step_.packet_rows, width, workers).gradient();
  PlanProgress(optimizer, of_shard ? of_shard->table_has_keys : gradient_.count > 0);
  table_.Sweep(workers);  // if the last step's failed

  const size_t count = gradient_.count;
  const bool adjust = step_.scale != 1 || step_.clip_value > 0;
  if (adjust) adjusted_ = Scratch<float>(count * width);
  refs_ = Scratch<Ref>(count + kPadding);
  std::fill_n(refs_.data() + count, kPadding, kAbsent);
  workers.ForRanges(count, Workers::kKeyCost + adjust * width, [&](size_t begin, size_t end) {
    store_.index.Find(gradient_.keys + begin, end - begin, refs_.data() + begin);
    if (!adjust) return;
    ScaleAndClip(gradient_.values + begin * width, (end - begin) * width, step_.scale,
                 step_.clip_value, adjusted_.data() + begin * width);
  });
  if (adjust) gradient_.values = adjusted_.data();
  PlanRows(workers);
}

void Table::Update::PlanProgress(const Optimizer& optimizer, bool has_keys) {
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
  progress_ = {before.clock, optimizer.name, optimizer.Slots(table_.width())};
  if (same_class) progress_.beta_powers = before.beta_powers;
  rule_ = optimizer.NextRule(&progress_, has_keys);
  decay_ = step_.weight_decay * optimizer.learning_rate;
}

void Table::Update::PlanRows(Workers workers) {
  Arrivals& arrivals = arrivals_.emplace(&store_, gradient_, refs_.data(), workers);
  if (store_.tier)
    store_.tier->Bring(gradient_.keys, refs_.data(), gradient_.count, arrivals.admitted());
  arrivals.Reserve(progress_.slots);
  new_slots_ = table_.PrepareSlots(progress_);
  if (store_.codec.is_float()) return;
  decoded_ = Scratch<float>(gradient_.count * table_.width());
  positions_.resize(gradient_.count + kPadding);
  std::iota(positions_.begin(), positions_.begin() + gradient_.count, 0);
}

// Key i has row rows[i] of `values`. Returns the number of keys whose gradient is not finite.
template <class Formula>
size_t Table::Update::Train(Formula formula, float* values, const Ref* rows, size_t begin,
                            size_t end) const {
  size_t skipped = 0;
  Vectorized(table_.width(), [&, formula, values, rows, begin, end](size_t width) {
    // Copies, which the compiler can keep in registers across the stores to rows.
    const size_t slot_width = store_.hot.slot_width();
    float* const slots = store_.hot.slots(0);
    Usage* const usage = &store_.hot.usage(0);
    const Ref* const refs = refs_.data();
    const Gradient gradient = gradient_;
    const int64_t clock = progress_.clock;
    const float decay = decay_;

    const Columns columns{width};
    const Prefetcher prefetch_values(width * sizeof(float)),
        prefetch_slots(slot_width * sizeof(float));
    const auto prefetch = [&](size_t i) {
      prefetch_values(values + rows[i] * width);
      prefetch_slots(slots + refs[i] * slot_width);
      Prefetch(usage + refs[i]);
    };
    const size_t ahead = Lookahead((width + slot_width) * sizeof(float) + kCacheLine);
    for (size_t i = begin; i < begin + ahead; ++i) prefetch(i);
    for (size_t i = begin; i < end; ++i) {
      prefetch(i + ahead);
      const float* g = gradient.values + i * width;
      if (!columns.AllFinite(g)) {
        ++skipped;
        continue;
      }
      if (refs[i] == kAbsent) continue;  // it waits for admission
      float* w = values + rows[i] * width;
      if (decay != 0) columns.ForEach([=](size_t j) { w[j] -= w[j] * decay; });
      formula(columns, g, w, slots + refs[i] * slot_width);
      usage[refs[i]].Count(gradient.occurrences[i], clock);
    }
  });
  return skipped;
}

size_t Table::Update::Train(size_t begin, size_t end) const {
  const auto train = [&](float* values, const Ref* rows) {
    return std::visit([&](auto formula) { return Train(formula, values, rows, begin, end); },
                      rule_);
  };
  const RowCodec& codec = store_.codec;
  const RowStore& hot = store_.hot;
  if (codec.is_float()) return train(reinterpret_cast<float*>(hot.values(0)), refs_.data());

  const Prefetcher prefetch(codec.bytes());
  for (size_t i = begin, ahead = Lookahead(codec.bytes()); i < end; ++i) {
    prefetch(hot.values(refs_[i + ahead]));
    codec.Decode(hot.values(refs_[i]), &decoded_[i * codec.width()]);
  }
  const size_t skipped = train(decoded_.data(), positions_.data());
  for (size_t i = begin; i < end; ++i) {
    if (refs_[i] == kAbsent) continue;
    codec.EncodeUnbiased(&decoded_[i * codec.width()], gradient_.keys[i], progress_.clock,
                         hot.values(refs_[i]));
  }
  return skipped;
}

void Table::Update::NoteKeys() noexcept {
  const int64_t newest = store_.followers.newest_clock();
  for (size_t i = 0; i < gradient_.count; ++i) {
    Prefetch(&store_.hot.usage(refs_[i + kPadding]));
    if (refs_[i] == kAbsent || store_.hot.usage(refs_[i]).version() <= newest) {
      store_.Note(gradient_.keys[i]);
    }
  }
}

void Table::Update::Commit(Workers workers) noexcept {
  if (new_slots_) {
    table_.CommitSlots(std::move(*new_slots_));
  } else if (!SameInitials(progress_.slots, table_.progress_.slots)) {
    store_.followers.NoteNewSlots();
  }
  if (newcomer_) table_.trained_by_.push_back(*newcomer_);
  if (store_.followers.any()) NoteKeys();
  arrivals_->Commit(table_.origin_, progress_.clock, workers);
  table_.admitted_keys_ += arrivals_->admitted();

  std::atomic<int64_t> skipped = merged_ ? merged_->spoiled() : step_.of_shard->spoiled;
  const size_t cost = table_.width() + store_.hot.slot_width() + Workers::kKeyCost;
  workers.ForRanges(gradient_.count, cost,
                    [&](size_t begin, size_t end) { skipped += Train(begin, end); });
  if (store_.tier) store_.tier->MarkChanged(refs_.data(), gradient_.count);
  step_.first_non_finite = skipped > 0 && table_.non_finite_keys_ == 0;
  table_.non_finite_keys_ += skipped;
  const int64_t clock = progress_.clock = std::min(progress_.clock + 1, kMaxCount);
  table_.progress_ = std::move(progress_);

  const Eviction& rules = table_.options_.eviction;
  const auto is_due = [&](int64_t every) { return every > 0 && clock % every == 0; };
  if (store_.bloom && is_due(rules.steps_to_live)) {
    store_.bloom->Halve(table_.share_.buckets);
    store_.followers.NoteFallenCells();
  }
  table_.due_ = {is_due(rules.age_every), is_due(rules.l2_every), rules.max_rows > 0};
  table_.TidyQuietly(workers);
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
