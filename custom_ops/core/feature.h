#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include "core/buffer.h"

namespace embedvar {

enum class Combiner { kSum, kMean, kSqrtN };

// A batch of ids for one table, in bags that each give one vector. Unpooled ids are bags of one.
struct Feature {
  size_t table = 0;  // its place in the group
  const int64_t* ids = nullptr;
  const float* weights = nullptr;  // optional, and laid out like `ids`
  size_t bag_count = 0;
  // Bag b is ids[splits[b]] up to ids[splits[b + 1]], or else `bag_size` ids from ids[b * stride].
  const int64_t* splits = nullptr;
  size_t bag_size = 1, stride = 1;

  Combiner combiner = Combiner::kSum;
  std::optional<int64_t> padding;
  float max_norm = 0;  // 0 is off

  // Positions number the feature's own ids from 0, padding included.
  size_t FirstPosition(size_t bag) const { return splits ? splits[bag] : bag * bag_size; }
  size_t Offset(size_t bag) const { return splits ? splits[bag] : bag * stride; }
  size_t id_count() const { return FirstPosition(bag_count); }

  // The factor by which `max_norm` shortens a row of this squared norm.
  float Clip(float squared_norm) const {
    return max_norm / std::fmax(std::sqrt(squared_norm), max_norm);
  }
};

// One vector for each bag of a feature, within a tensor that may hold other features too.
template <class Float>
struct Vectors {
  Float* data = nullptr;
  size_t stride = 0;

  Float* operator[](size_t bag) const { return data + bag * stride; }
};

// A run of a feature's bags, with the keys side by side and the padding gone.
class Bags {
 public:
  Bags(const Feature& feature, size_t first, size_t last);

  size_t count() const { return count_; }
  size_t key_count() const { return start(count_); }
  const int64_t* keys() const { return keys_; }
  // Whether each bag is one key, to be taken as it is.
  bool plain() const { return !starts_ && bag_size_ == 1 && !weights_; }

  // Bag b has the keys from start(b) up to start(b + 1).
  size_t start(size_t bag) const { return starts_ ? starts_[bag] - base_ : bag * bag_size_; }
  float weight(size_t i) const { return weights_ ? weights_[i] : 1; }
  size_t position(size_t i) const {
    return positions_.data() ? positions_[i] : first_position_ + i;
  }

  // One over the bag's denominator, or 0 where that is 0.
  float Scale(size_t bag) const {
    if (combiner_ == Combiner::kSum) return 1;
    const size_t begin = start(bag), end = start(bag + 1);
    const bool mean = combiner_ == Combiner::kMean;
    float total = weights_ ? 0 : end - begin;
    for (size_t i = begin; weights_ && i < end; ++i)
      total += weights_[i] * (mean ? 1 : weights_[i]);
    return total == 0 ? 0 : 1 / (mean ? total : std::sqrt(total));
  }

 private:
  void Gather(const Feature& feature, size_t first);

  size_t count_, bag_size_, first_position_;
  Combiner combiner_;
  const int64_t* keys_;
  const float* weights_;
  const int64_t* starts_;
  int64_t base_;
  Scratch<int64_t> own_keys_, own_starts_, positions_;
  Scratch<float> own_weights_;
};

}  // namespace embedvar
