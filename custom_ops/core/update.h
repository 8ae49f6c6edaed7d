// The grouped update.
#pragma once

#include <optional>
#include <vector>

#include "core/arrivals.h"
#include "core/gradient.h"
#include "core/optimizer.h"
#include "core/table.h"
#include "core/workers.h"

namespace embedvar {

// A shard's keys of a table's summed gradient.
struct ShardGradient {
  Gradient gradient;
  bool table_has_keys;  // on any shard
  bool spoiled;         // see PacketReader; it is reported to one shard
};

// What one table receives in a step.
struct TableStep {
  Table* table;
  const float* packets;
  size_t packet_rows;
  float scale = 1;       // multiplies the gradient
  float clip_value = 0;  // then bounds each element; 0 is off
  float weight_decay = 0;
  std::optional<ShardGradient> of_shard = {};  // in place of the packets, which still give the cost

  // Set by ApplyStep when this was the first step in which the table skipped a key.
  bool first_non_finite = false;
};

// Applies one step to distinct tables: to all of them or, if it throws, to none.
void ApplyStep(const Optimizer& optimizer, std::vector<TableStep>* steps, Workers workers);

// One table's share of a step. It holds the table's lock for as long as it lives.
class Table::Update {
 public:
  explicit Update(TableStep* step);

  // Does all that can fail, and changes nothing that can be seen.
  void Prepare(const Optimizer& optimizer, Workers workers);
  void Commit(Workers workers) noexcept;

 private:
  void PlanProgress(const Optimizer& optimizer, bool has_keys);
  void PlanRows(Workers workers);
  void NoteKeys() noexcept;
  size_t Train(size_t begin, size_t end) const;
  template <class Formula>
  size_t Train(Formula formula, float* values, const Ref* rows, size_t begin, size_t end) const;

  TableStep& step_;
  Table& table_;
  std::unique_lock<SharedMutex> lock_;
  KeyStore& store_;

  std::optional<MergedGradient> merged_;
  Gradient gradient_;
  Scratch<float> adjusted_;  // the gradient after scaling and clipping
  Scratch<Ref> refs_;
  std::optional<Arrivals> arrivals_;
  // Half-size rows are trained as copies, by their position in the gradient.
  Scratch<float> decoded_;
  std::vector<Ref> positions_;

  Progress progress_;
  Rule rule_;
  float decay_ = 0;
  std::optional<uint64_t> newcomer_;
  std::optional<NewSlots> new_slots_;
};

}  // namespace embedvar
