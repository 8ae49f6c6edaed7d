// Reads the features of a grouped lookup from an op's attributes and inputs.
#pragma once

#include <string>
#include <vector>

#include "core/feature.h"
#include "ops/kernel.h"

// Shared by the lookup and its gradients.
//
// Each feature takes the next tensor of `ids`, and of `weights` if it is weighted. From `bags`, a
// ragged one takes its row splits, and a sparse one its indices and dense shape. With `stacked`,
// dense features share one [batch, features] or [batch, features, bag] tensor of ids, and one of
// weights. With `joined`, they share one [batch, total width] output. A feature that is weighted or
// has a max_norm also has one of the `R` tensors of rows as read.
#define EV_GROUP_SIGNATURE               \
  Input("ids: I * int64")                \
      .Input("bags: B * int64")          \
      .Input("weights: W * float")       \
      .Attr("I: int >= 1")               \
      .Attr("B: int >= 0")               \
      .Attr("W: int >= 0")               \
      .Attr("O: int >= 1")               \
      .Attr("R: int >= 0")               \
      .Attr("widths: list(int)")         \
      .Attr("feature_tables: list(int)") \
      .Attr("layouts: list(string)")     \
      .Attr("combiners: list(string)")   \
      .Attr("weighted: list(bool)")      \
      .Attr("padded: list(bool)")        \
      .Attr("paddings: list(int)")       \
      .Attr("max_norms: list(float)")    \
      .Attr("stacked: bool")             \
      .Attr("joined: bool")

namespace embedvar {

// The features of one call, checked.
struct Batch {
  std::vector<Feature> features;
  std::vector<tf::TensorShape> output_shapes;
  std::vector<std::vector<int64_t>> own_splits;
};

class Group {
 public:
  // Where a feature's tensors are in the op's lists; -1 if it has none.
  struct Member {
    enum class Layout { kDense, kRagged, kSparse };

    Feature settings;
    Layout layout;
    bool pooled;
    int ids, bags, weights, rows, output;
    size_t width, column;
  };

  explicit Group(tf::OpKernelConstruction* context);

  const std::vector<Member>& members() const { return members_; }
  const std::vector<int64_t>& widths() const { return widths_; }

  // Errors name the tables, if given.
  Batch Read(tf::OpKernelContext* context, const std::vector<const Table*>& tables = {}) const;

  template <class Float>
  Vectors<Float> VectorsIn(Float* output, const Member& member) const {
    return {output + member.column, joined_ ? total_width_ : member.width};
  }

 private:
  void Parse(tf::OpKernelConstruction* context);

  std::vector<Member> members_;
  std::vector<int64_t> widths_;
  bool stacked_, joined_;
  size_t total_width_ = 0;
};

}  // namespace embedvar
