#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <vector>

namespace embedvar {

// Spreads work over a thread pool that the host owns.
//
// The caller takes tasks too, and waits only for tasks that have started. A call therefore ends
// even when every pool thread is blocked, which makes it safe to nest and to use under a lock.
class Workers {
 public:
  class Pool {
   public:
    virtual ~Pool() = default;
    virtual void Schedule(std::function<void()> work) = 0;
  };

  Workers() = default;  // runs everything on the caller
  Workers(Pool* pool, size_t threads) : pool_(pool), threads_(std::max<size_t>(threads, 1)) {}

  size_t threads() const { return threads_; }

  // As many of these workers as are worth waking for work of this cost.
  Workers For(size_t cost) const { return {pool_, std::min(threads_, cost / kTaskCost)}; }

  // Those that a task may use for itself when it is `part` of a job's `whole`.
  Workers ForShare(size_t part, size_t whole) const {
    return {pool_, std::min(threads_, (threads_ * part + whole / 2) / std::max<size_t>(whole, 1))};
  }

  // Calls task(i) for each i below `tasks`, and then rethrows the first exception of a task.
  template <class Task>
  void ForEach(size_t tasks, const Task& task) const {
    if (threads_ > 1 && tasks > 1) return Spread(tasks, std::cref(task));
    for (size_t i = 0; i < tasks; ++i) task(i);
  }

  // Calls task(i, helpers) for each cost, the dearest first so that the workers finish together.
  // A task that is much of the whole gets helpers to divide itself among.
  template <class Task>
  void ForEachByCost(const std::vector<size_t>& costs, const Task& task) const {
    const size_t total = std::accumulate(costs.begin(), costs.end(), size_t{0});
    const Workers workers = For(total);
    std::vector<size_t> order;
    try {
      order.resize(workers.threads_ > 1 ? costs.size() : 0);
    } catch (const std::bad_alloc&) {  // any order will do
    }
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return costs[a] > costs[b]; });
    workers.ForEach(costs.size(), [&](size_t i) {
      if (!order.empty()) i = order[i];
      task(i, workers.ForShare(costs[i], total));
    });
  }

  // Calls task(begin, end) on ranges that cover `count` items.
  template <class Task>
  void ForRanges(size_t count, size_t item_cost, const Task& task) const {
    const size_t step = threads_ > 1 ? std::max<size_t>(kTaskCost / item_cost, 1) : count;
    if (count <= step) return task(0, count);
    ForEach((count + step - 1) / step,
            [&](size_t i) { task(i * step, std::min(count, (i + 1) * step)); });
  }

  // Calls consume(*item) for each item that `produce` returns, until one is empty, and meanwhile
  // produces the next.
  template <class Produce, class Consume>
  void Pipeline(const Produce& produce, const Consume& consume) const {
    for (auto item = produce(); item;) {
      decltype(item) next;
      ForEach(2, [&](size_t task) { task == 0 ? consume(*item) : void(next = produce()); });
      item = std::move(next);
    }
  }

  // Costs are in floats moved. Finding a key counts as one or two cache lines of them.
  static constexpr size_t kKeyCost = 24;
  static constexpr size_t kTaskCost = 1 << 17;

 private:
  void Spread(size_t tasks, const std::function<void(size_t)>& task) const;

  Pool* pool_ = nullptr;
  size_t threads_ = 1;
};

}  // namespace embedvar
