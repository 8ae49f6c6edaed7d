#include "ops/group.h"

#include <algorithm>
#include <numeric>

namespace embedvar {
namespace {

using Layout = Group::Member::Layout;
using Sizes = std::vector<int64_t>;

constexpr int64_t kMostBags = int64_t{1} << 30;

// Each of these describes the bags in `feature`, and returns the shape that they have.

Sizes ReadDense(const tf::Tensor& ids, bool pooled, Feature* feature) {
  const auto dimensions = ids.shape().dim_sizes();
  Sizes sizes(dimensions.begin(), dimensions.end());
  if (!pooled) return sizes;
  Require(ids.dims() >= 2, "a combiner needs ids of rank 2 or more. Received: shape ",
          ids.shape().DebugString());
  feature->stride = feature->bag_size = sizes.back();
  sizes.pop_back();
  return sizes;
}

Sizes ReadColumn(const tf::Tensor& ids, bool pooled, int64_t column, int64_t columns,
                 Feature* feature) {
  Require(ids.dims() == 2 + pooled && ids.dim_size(1) == columns, "`ids` must have shape [batch, ",
          columns, pooled ? ", bag]" : "]", ". Received: shape ", ids.shape().DebugString());
  feature->bag_size = pooled ? ids.dim_size(2) : 1;
  feature->stride = columns * feature->bag_size;
  if (ids.NumElements() > 0) {
    feature->ids += column * feature->bag_size;
    if (feature->weights) feature->weights += column * feature->bag_size;
  }
  return {ids.dim_size(0)};
}

Sizes ReadRagged(const tf::Tensor& ids, const tf::Tensor& row_splits, Feature* feature) {
  const int64_t* splits = feature->splits = Data<int64_t>(row_splits);
  const int64_t size = row_splits.NumElements();
  Require(
      ids.dims() == 1 && row_splits.dims() == 1 && size > 0 && splits[0] == 0 &&
          splits[size - 1] == ids.NumElements() && std::is_sorted(splits, splits + size),
      "the row splits of ragged `ids` must be a vector that rises from 0 to the number of ids, ",
      ids.NumElements(), ". Build the tensor with `validate=True` to find the fault.");
  return {size - 1};
}

Sizes ReadSparse(const tf::Tensor& ids, const tf::Tensor& indices, const tf::Tensor& dense_shape,
                 Sizes* splits, Feature* feature) {
  const int64_t count = ids.NumElements(), rank = dense_shape.NumElements();
  Require(rank >= 2 && ids.dims() == 1 && indices.shape() == ShapeOf({count, rank}),
          "sparse `ids` need rank 2 or more, and one index for each value.");
  const Sizes sizes(Data<int64_t>(dense_shape), Data<int64_t>(dense_shape) + rank - 1);
  const int64_t bags = ShapeOf(sizes).num_elements();
  Require(bags <= kMostBags, "`ids` may have at most ", kMostBags, " bags. Received: ", bags);
  splits->assign(bags + 1, 0);
  const int64_t* index = Data<int64_t>(indices);
  for (int64_t i = 0, previous = 0; i < count; ++i, index += rank) {
    int64_t bag = 0;
    for (int64_t axis = 0; axis + 1 < rank; ++axis) {
      Require(index[axis] >= 0 && index[axis] < sizes[axis], "index ", i,
              " of sparse `ids` lies outside their `dense_shape`.");
      bag = bag * sizes[axis] + index[axis];
    }
    Require(bag >= previous, "the indices of sparse `ids` are out of order. Sort them with ",
            "`tf.sparse.reorder`.");
    ++(*splits)[(previous = bag) + 1];
  }
  std::partial_sum(splits->begin(), splits->end(), splits->begin());
  feature->splits = splits->data();
  return sizes;
}

template <class T>
T Named(const std::string& name, std::initializer_list<std::pair<const char*, T>> choices) {
  for (const auto& [choice, value] : choices) {
    if (name == choice) return value;
  }
  Fail(Fault::kBadInput, "'", name, "' is not a layout or a combiner.");
}

}  // namespace

Group::Group(tf::OpKernelConstruction* context)
    : widths_(Attr<Sizes>(context, "widths")),
      stacked_(Attr<bool>(context, "stacked")),
      joined_(Attr<bool>(context, "joined")) {
  try {
    Parse(context);
  } catch (const Error& error) {
    context->SetStatus(absl::InvalidArgumentError(error.what()));
  }
}

void Group::Parse(tf::OpKernelConstruction* context) {
  const auto tables = Attr<Sizes>(context, "feature_tables");
  const auto layouts = Attr<std::vector<std::string>>(context, "layouts");
  const auto combiners = Attr<std::vector<std::string>>(context, "combiners");
  const auto weighted = Attr<std::vector<bool>>(context, "weighted");
  const auto padded = Attr<std::vector<bool>>(context, "padded");
  const auto paddings = Attr<Sizes>(context, "paddings");
  const auto max_norms = Attr<std::vector<float>>(context, "max_norms");
  for (size_t size : {layouts.size(), combiners.size(), weighted.size(), padded.size(),
                      paddings.size(), max_norms.size()}) {
    Require(size == tables.size() && size > 0, "Each feature needs one of every attribute.");
  }
  for (int64_t width : widths_) ValidateWidth(width);

  int bags = 0, weights = 0, rows = 0;
  const int count = tables.size();
  for (int f = 0; f < count; ++f) {
    Require(static_cast<size_t>(tables[f]) < widths_.size(), "A feature names no table.");
    Member& member = members_.emplace_back();
    member.settings.table = tables[f];
    member.settings.max_norm = max_norms[f];
    if (padded[f]) member.settings.padding = paddings[f];
    member.settings.combiner = Named<Combiner>(combiners[f], {{"none", Combiner::kSum},
                                                              {"sum", Combiner::kSum},
                                                              {"mean", Combiner::kMean},
                                                              {"sqrtn", Combiner::kSqrtN}});
    member.pooled = combiners[f] != "none";
    member.layout = Named<Layout>(
        layouts[f],
        {{"dense", Layout::kDense}, {"ragged", Layout::kRagged}, {"sparse", Layout::kSparse}});
    Require(!stacked_ || member.layout == Layout::kDense, "Stacked ids must be dense.");
    member.ids = stacked_ ? 0 : f;
    member.bags = bags;
    bags += static_cast<int>(member.layout);
    member.weights = !weighted[f] ? -1 : stacked_ ? 0 : weights;
    weights = std::max(weights, member.weights + 1);
    member.rows = weighted[f] || max_norms[f] > 0 ? rows++ : -1;
    member.output = joined_ ? 0 : f;
    member.width = widths_[tables[f]];
    member.column = joined_ ? total_width_ : 0;
    total_width_ += member.width;
  }
  const auto length = [&](const char* list) { return Attr<int>(context, list); };
  Require(length("I") == (stacked_ ? 1 : count) && length("O") == (joined_ ? 1 : count) &&
              length("B") == bags && length("W") == weights && length("R") == rows,
          "The numbers of tensors do not match the features.");
}

Batch Group::Read(tf::OpKernelContext* context, const std::vector<const Table*>& tables) const {
  const tf::OpInputList all_ids = Inputs(context, "ids"), bags = Inputs(context, "bags"),
                        weights = Inputs(context, "weights");
  Batch batch;
  batch.features.reserve(members_.size());
  const auto read = [&](const Member& member) {
    const int64_t number = batch.features.size();
    Feature& feature = batch.features.emplace_back(member.settings);
    const tf::Tensor& ids = all_ids[member.ids];
    feature.ids = Data<int64_t>(ids);
    if (member.weights >= 0) {
      const tf::TensorShape& shape = weights[member.weights].shape();
      if (shape != ids.shape()) {
        Fail(Fault::kBadInput, "`weights` must have the shape of the ids, ",
             ids.shape().DebugString(), ". Received: shape ", shape.DebugString());
      }
      feature.weights = Data<float>(weights[member.weights]);
    }

    Sizes sizes;
    if (stacked_) {
      sizes = ReadColumn(ids, member.pooled, number, members_.size(), &feature);
    } else if (member.layout == Layout::kDense) {
      sizes = ReadDense(ids, member.pooled, &feature);
    } else if (member.layout == Layout::kRagged) {
      sizes = ReadRagged(ids, bags[member.bags], &feature);
    } else {
      sizes = ReadSparse(ids, bags[member.bags], bags[member.bags + 1],
                         &batch.own_splits.emplace_back(), &feature);
    }
    sizes.push_back(member.width);
    const tf::TensorShape shape = ShapeOf(sizes);
    const int64_t count = feature.bag_count = shape.num_elements() / member.width;
    Require(count <= kMostBags, "`ids` may have at most ", kMostBags, " bags. Received: ", count);
    if (!joined_) return batch.output_shapes.push_back(shape);

    if (number == 0) batch.output_shapes.push_back(ShapeOf({count, int64_t(total_width_)}));
    const int64_t examples = batch.output_shapes[0].dim_size(0);
    if (shape.dims() < 2 || shape.dim_size(0) != examples || count != examples) {
      Fail(Fault::kBadInput, "`concat=True` needs one vector for each of the ", examples,
           " examples, and these ids give shape ", shape.DebugString(),
           ". Give the feature a combiner, and all features one batch size.");
    }
  };
  for (const Member& member : members_) {
    if (tables.empty()) {
      read(member);
    } else {
      About(tables[member.settings.table]->name(), [&] { read(member); });
    }
  }
  return batch;
}

}  // namespace embedvar
