#include "core/gradient.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "core/distinct.h"
#include "core/error.h"
#include "core/hash.h"
#include "core/simd.h"

namespace embedvar {
namespace {

constexpr size_t kMostParts = 32;  // each part reads all the keys

// Returns the gradient of each key's row, given the gradient of the clipped row.
Scratch<float> ThroughClip(const Upstream& lookup, const Bags& bags, size_t width) {
  Scratch<float> result(bags.key_count() * width);
  Vectorized([&] {
    const Columns columns{width};
    for (size_t bag = 0, i = 0; bag < bags.count(); ++bag) {
      const float* upstream = lookup.gradient[bag];
      for (; i < bags.start(bag + 1); ++i) {
        const float* row = lookup.rows + bags.position(i) * width;
        const float squared_norm = columns.Dot(row, row), clip = lookup.feature->Clip(squared_norm);
        const float radial = clip < 1 ? columns.Dot(row, upstream) / squared_norm : 0;
        float* out = result.data() + i * width;
        columns.ForEach([=](size_t j) { out[j] = clip * (upstream[j] - radial * row[j]); });
      }
    }
  });
  return result;
}

}  // namespace

// Finds the distinct keys when it is made, and then sums into memory that the caller provides.
//
// Workers divide the keys by hash. Each key's terms are therefore added in the order given, and the
// sums do not depend on the number of workers. The order of the keys does.
class GradientSum {
 public:
  GradientSum(const std::vector<Upstream>& lookups, size_t width, Workers workers);
  GradientSum(const std::vector<Gradient>& gradients, size_t width, Workers workers);

  size_t count() const { return count_; }
  // The result points into this object and at `values`, which has room for count() rows.
  Gradient Sum(float* values) const;

 private:
  class Part;

  template <class Collect>
  void Divide(size_t terms, const Collect& collect);

  size_t width_, count_ = 0;
  Workers workers_;
  std::vector<Part> parts_;
  std::vector<Scratch<float>> through_clip_;
  Scratch<int64_t> keys_;
  Scratch<uint32_t> occurrences_;
};

// The terms whose keys fall in one part of the hash range.
class GradientSum::Part {
 public:
  struct Term {
    const float* gradient;
    float factor;
    uint32_t tally;  // the occurrences, until Number() puts the key's number here
  };

  // `collect` calls its argument with (key, gradient, factor, occurrences) for every term.
  template <class Collect>
  void Select(size_t most, uint64_t part, uint64_t parts, const Collect& collect) {
    keys_ = Scratch<int64_t>(most + 2);
    terms_ = Scratch<Term>(most + kPadding);
    int64_t* keys = keys_.data() + 1;
    Term* terms = terms_.data();
    size_t size = 0;
    collect([&](int64_t key, const float* gradient, float factor, uint32_t occurrences) {
      keys[size] = key;
      terms[size] = {gradient, factor, occurrences};
      size += parts == 1 || (HashOf(key) >> 32) * parts >> 32 == part;
    });
    std::fill_n(terms + size, kPadding, Term{});
    size_ = size;
  }

  // Numbers the distinct keys from 1 in the order they first appear, and moves them to the front.
  void Number() {
    occurrences_ = Scratch<uint32_t>(size_ + 2);
    const auto tally = [occurrences = occurrences_.data(), terms = terms_.data()](
                           size_t i, uint32_t number, uint32_t next) {
      occurrences[next] = 0;
      occurrences[number] += terms[i].tally;
      terms[i].tally = number;
    };
    count_ = NumberKeys(keys_.data(), size_, tally);
  }

  void Sum(size_t width, float* sums) const {
    const std::vector<float> zeros(width);
    Vectorized(width, [&, sums](size_t width) {
      const Columns columns{width};
      const Prefetcher prefetch(width * sizeof(float));
      const size_t ahead = Lookahead(width * sizeof(float));
      const Term* const terms = terms_.data();
      const float* const sources[] = {sums, zeros.data()};
      uint32_t started = 0;
      for (size_t i = 0, size = size_; i < size; ++i) {
        prefetch(terms[i + ahead].gradient);
        const auto [gradient, factor, number] = terms[i];
        const size_t is_first = number > started, offset = (number - 1) * width;
        started += is_first;
        float* sum = sums + offset;
        const float* so_far = sources[is_first] + (offset & (is_first - 1));
        columns.ForEach([=, g = gradient, f = factor](size_t j) { sum[j] = so_far[j] + f * g[j]; });
      }
    });
  }

  size_t count() const { return count_; }
  const int64_t* keys() const { return keys_.data() + 1; }
  const uint32_t* occurrences() const { return occurrences_.data() + 1; }

  size_t first = 0;  // its first key's place among those of all parts

 private:
  static constexpr size_t kPadding = 32;

  size_t size_ = 0, count_ = 0;
  Scratch<int64_t> keys_;
  Scratch<Term> terms_;
  Scratch<uint32_t> occurrences_;
};

template <class Collect>
void GradientSum::Divide(size_t terms, const Collect& collect) {
  RequireNumberable(terms);
  const size_t worthwhile = workers_.For(terms * (width_ + Workers::kKeyCost)).threads();
  const size_t parts = std::min(worthwhile, kMostParts);
  parts_.resize(parts);
  workers_.ForEach(parts, [&](size_t p) {
    Vectorized([&] { parts_[p].Select(terms, p, parts, collect); });
    parts_[p].Number();
  });
  for (Part& part : parts_) part.first = std::exchange(count_, count_ + part.count());
  if (parts == 1) return;
  keys_ = Scratch<int64_t>(count_);
  occurrences_ = Scratch<uint32_t>(count_);
}

GradientSum::GradientSum(const std::vector<Upstream>& lookups, size_t width, Workers workers)
    : width_(width), workers_(workers) {
  std::vector<Bags> all_bags;
  size_t terms = 0;
  for (const Upstream& lookup : lookups) {
    const Bags& bags = all_bags.emplace_back(*lookup.feature, 0, lookup.feature->bag_count);
    through_clip_.push_back(lookup.feature->max_norm > 0 ? ThroughClip(lookup, bags, width)
                                                         : Scratch<float>());
    terms += bags.key_count();
  }
  Divide(terms, [&](const auto& add) {
    for (size_t k = 0; k < lookups.size(); ++k) {
      const Bags& bags = all_bags[k];
      const int64_t* keys = bags.keys();
      const Vectors<const float> upstream = lookups[k].gradient;
      const float* clipped = through_clip_[k].data();
      const size_t count = bags.count();
      if (bags.plain() && !clipped) {
        for (size_t i = 0; i < count; ++i) add(keys[i], upstream[i], 1, 1);
        continue;
      }
      for (size_t bag = 0, i = 0; bag < count; ++bag) {
        const float scale = bags.Scale(bag);
        for (const size_t end = bags.start(bag + 1); i < end; ++i) {
          add(keys[i], clipped ? clipped + i * width : upstream[bag], bags.weight(i) * scale, 1);
        }
      }
    }
  });
}

GradientSum::GradientSum(const std::vector<Gradient>& gradients, size_t width, Workers workers)
    : width_(width), workers_(workers) {
  size_t terms = 0;
  for (const Gradient& gradient : gradients) terms += gradient.count;
  Divide(terms, [&](const auto& add) {
    for (const Gradient& g : gradients) {
      for (size_t i = 0; i < g.count; ++i)
        add(g.keys[i], g.values + i * width, 1, g.occurrences[i]);
    }
  });
}

Gradient GradientSum::Sum(float* values) const {
  const bool divided = parts_.size() > 1;
  workers_.ForEach(parts_.size(), [&](size_t p) {
    const Part& part = parts_[p];
    part.Sum(width_, values + part.first * width_);
    if (!divided) return;
    std::copy_n(part.keys(), part.count(), keys_.data() + part.first);
    std::copy_n(part.occurrences(), part.count(), occurrences_.data() + part.first);
  });
  if (divided) return {count_, keys_.data(), occurrences_.data(), values};
  return {count_, parts_[0].keys(), parts_[0].occurrences(), values};
}

void MakePackets(std::vector<PacketRequest>* requests,
                 const std::function<float*(size_t, size_t)>& allocate, Workers workers) {
  std::vector<size_t> costs;
  for (const PacketRequest& request : *requests) {
    size_t ids = 0;
    for (const Upstream& lookup : *request.lookups) ids += lookup.feature->id_count();
    costs.push_back(ids * (request.width + Workers::kKeyCost));
  }
  workers.ForEachByCost(costs, [&](size_t i, Workers helpers) {
    PacketRequest& request = (*requests)[i];
    const GradientSum sum(*request.lookups, request.width, helpers);
    const PacketWriter writer(sum.count(), request.width);
    float* packet = allocate(i, writer.rows());
    const Gradient gradient = sum.Sum(writer.values(packet));
    request.overflowed =
        writer.Finish(gradient.keys, gradient.occurrences, request.inspect, packet);
  });
}

MergedGradient::MergedGradient(const float* packets, size_t rows, size_t width, Workers workers)
    : width_(width), reader_(packets, rows, width) {
  const std::vector<Gradient>& pieces = reader_.gradients();
  if (pieces.size() == 1) gradient_ = pieces[0];
  if (pieces.size() <= 1) return;
  sum_ = std::make_unique<GradientSum>(pieces, width, workers);
  values_ = Scratch<float>(sum_->count() * width);
  gradient_ = sum_->Sum(values_.data());
}

MergedGradient::~MergedGradient() = default;

double MergedGradient::SquaredNorm(float scale) const {
  // Integer sums of the mantissas, one for each exponent, are exact in any order.
  std::array<uint64_t, 255> mantissas = {};
  bool overflowed = false;
  Vectorized([&] {
    const Columns columns{width_};
    for (size_t i = 0; i < gradient_.count; ++i) {
      const float* row = gradient_.values + i * width_;
      const float square =
          columns.Sum([=](size_t j) { return (row[j] * scale) * (row[j] * scale); });
      const uint32_t bits = __builtin_bit_cast(uint32_t, square);
      if (std::isnormal(square)) mantissas[bits >> 23] += (bits & 0x7FFFFF) | 0x800000;
      if (std::isinf(square)) overflowed |= columns.AllFinite(row);
    }
  });
  double total = overflowed ? INFINITY : 0;
  for (int exponent = 1; exponent < 255; ++exponent) {
    total += std::ldexp(static_cast<double>(mantissas[exponent]), exponent - 150);
  }
  return total;
}

}  // namespace embedvar
