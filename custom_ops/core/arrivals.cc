#include "core/arrivals.h"

#include "core/simd.h"

namespace embedvar {
namespace {

constexpr size_t kAhead = 12;
constexpr int64_t kNotFinite = -1;  // in place of a count

}  // namespace

Arrivals::Arrivals(KeyStore* store, const Gradient& gradient, Ref* refs, Workers workers)
    : store_(*store), gradient_(gradient), refs_(refs) {
  size_t count = 0;
  Vectorized([&] {
    count = std::count_if(refs, refs + gradient.count, [](Ref ref) { return !HasRow(ref); });
  });
  if (count == 0) return;
  const Scratch<Arrival> all(count);
  for (uint32_t i = 0, found = 0; found < count; ++i) {
    all[found] = {i, refs[i], 0};
    found += !HasRow(refs[i]);
  }
  workers.ForRanges(count, store->codec.width() + Workers::kKeyCost, [&](size_t begin, size_t end) {
    Vectorized([&] { ReadCounts(&all[begin], end - begin); });
  });

  const int64_t min_count = store->options.admission.min_count;
  admitted_.reserve(count);
  if (min_count > 1) waiting_.reserve(count);
  for (size_t k = 0; k < count; ++k) {
    if (all[k].count == kNotFinite) continue;
    const bool admit = all[k].count + gradient.occurrences[all[k].position] >= min_count;
    (admit ? admitted_ : waiting_).push_back(all[k]);
  }
}

void Arrivals::ReadCounts(Arrival* arrivals, size_t count) const {
  const Columns columns{store_.codec.width()};
  const Bloom* bloom = store_.bloom ? &*store_.bloom : nullptr;
  for (size_t k = 0; k < count; ++k) {
    const Arrival& coming = arrivals[std::min(k + kAhead, count - 1)];
    if (bloom) bloom->Prefetch(KeyOf(coming));
    Prefetch(&store_.waiting.usage(std::max(coming.ref, kWaitingBase)));
    Arrival& arrival = arrivals[k];
    refs_[arrival.position] = kAbsent;
    if (bloom) arrival.count = bloom->Estimate(KeyOf(arrival));
    if (arrival.ref != kAbsent) arrival.count = store_.waiting.usage(arrival.ref).frequency();
    if (!columns.AllFinite(gradient_.values + arrival.position * columns.width)) {
      arrival.count = kNotFinite;
    }
  }
}

void Arrivals::Reserve(const std::vector<Slot>& slots) {
  if (admitted_.empty() && waiting_.empty()) return;
  std::vector<int64_t> absent;
  absent.reserve(admitted_.size() + waiting_.size());
  const auto collect = [&](const std::vector<Arrival>& arrivals) {
    for (const Arrival& arrival : arrivals) {
      if (arrival.ref == kAbsent) absent.push_back(KeyOf(arrival));
    }
  };
  if (!store_.bloom) collect(waiting_);
  store_.waiting.Reserve(absent.size());
  collect(admitted_);
  store_.index.Reserve(absent.data(), absent.size());
  store_.hot.Reserve(admitted_.size());

  fresh_slots_.resize(TotalWidth(slots));
  SlotMap({}, slots)(nullptr, fresh_slots_.data());
  if (!store_.codec.is_float()) initial_rows_ = Scratch<float>(admitted() * store_.codec.width());
}

void Arrivals::CountWaiting(int64_t clock) noexcept {
  if (store_.bloom) {
    for (size_t k = 0; k < waiting_.size(); ++k) {
      store_.bloom->Prefetch(KeyOf(waiting_[std::min(k + kAhead, waiting_.size() - 1)]));
      store_.bloom->Add(KeyOf(waiting_[k]), gradient_.occurrences[waiting_[k].position]);
    }
    return;
  }
  const auto key_of = [&](size_t k) { return KeyOf(waiting_[k]); };
  store_.index.ForKeys(waiting_.size(), key_of, [&](size_t k) {
    Ref ref = waiting_[k].ref;
    if (ref == kAbsent) ref = store_.Move(key_of(k), kAbsent, &store_.waiting);
    store_.waiting.usage(ref).Count(gradient_.occurrences[waiting_[k].position], clock);
  });
}

void Arrivals::FillRows(const Origin& origin, size_t begin, size_t end) const noexcept {
  Vectorized(origin.width, [&](size_t width) {
    const RowStore& hot = store_.hot;
    const Columns slot_columns{fresh_slots_.size()};
    InitialRows initial = origin.initial_rows();
    initial.width = width;
    for (size_t k = begin; k < end; ++k) {
      const Ref row = refs_[admitted_[k].position];
      const Ref coming = refs_[admitted_[std::min(k + kAhead / 2, end - 1)].position];
      hot.PrefetchRow(coming);
      float* values = initial_rows_.data() ? &initial_rows_[k * width]
                                           : reinterpret_cast<float*>(hot.values(row));
      initial.Fill(KeyOf(admitted_[k]), values);
      if (initial_rows_.data()) store_.codec.Encode(values, hot.values(row));
      slot_columns.Copy(fresh_slots_.data(), hot.slots(row));
    }
  });
}

void Arrivals::Commit(const Origin& origin, int64_t clock, Workers workers) noexcept {
  CountWaiting(clock);
  if (admitted_.empty()) return;
  const auto key_of = [&](size_t k) { return KeyOf(admitted_[k]); };
  store_.index.ForKeys(admitted_.size(), key_of, [&](size_t k) {
    const auto [position, ref, count] = admitted_[k];
    refs_[position] = store_.Move(key_of(k), ref, &store_.hot);
    store_.hot.usage(refs_[position]) = {count, kNeverTrained};
  });
  workers.ForRanges(admitted_.size(), origin.width + fresh_slots_.size(),
                    [&](size_t begin, size_t end) { FillRows(origin, begin, end); });
}

}  // namespace embedvar
