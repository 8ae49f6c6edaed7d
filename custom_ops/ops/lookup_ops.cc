// The grouped lookup and its two gradients.

#include <algorithm>

#include "core/gradient.h"
#include "core/lookup.h"
#include "ops/group.h"

namespace embedvar {
namespace {

using tf::shape_inference::InferenceContext;

// `anchors` are there to receive the gradients: one for each table, or none.
REGISTER_OP("EmbedVarLookup")
    .Input("tables: T * resource")
    .Input("anchors: A * float")
    .EV_GROUP_SIGNATURE.Output("outputs: O * float")
    .Output("rows: R * float")
    .Attr("T: int >= 1")
    .Attr("A: int >= 0")
    .SetShapeFn(tf::shape_inference::UnknownShape);

// An anchor holds zeros unless something that knows nothing of tables has applied its gradient.
void RequireUntouched(const tf::Tensor& anchor) {
  uint32_t bits = 0;
  for (int64_t i = 0, size = anchor.NumElements(); i < size; ++i) {
    bits |= __builtin_bit_cast(uint32_t, Data<float>(anchor)[i]);
  }
  if (bits << 1 == 0) return;
  Fail(Fault::kWrongState, "its variable was changed directly, which trains no row. Train it with ",
       "one of `tf_embedvar.optimizers`, after assigning zeros to `layer.table.anchor`.");
}

tf::TensorShape RowsShape(const Feature& feature, size_t width) {
  return ShapeOf({static_cast<int64_t>(feature.id_count()), static_cast<int64_t>(width)});
}

class LookupKernel : public Kernel {
 public:
  explicit LookupKernel(tf::OpKernelConstruction* context) : Kernel(context), group_(context) {}

  void Run(tf::OpKernelContext* context, Workers workers) override {
    const std::vector<TablePtr> resources = FindTables(context, Inputs(context, "tables"));
    const tf::OpInputList anchors = Inputs(context, "anchors");
    Require(resources.size() == group_.widths().size(), "Each table needs a width.");
    std::vector<const Table*> tables;
    for (int t = 0; t < static_cast<int>(resources.size()); ++t) {
      const Table& table = *tables.emplace_back(&resources[t]->table);
      About(table.name(), [&] {
        Require(static_cast<int64_t>(table.width()) == group_.widths()[t], "it has width ",
                table.width(), ", not ", group_.widths()[t], ".");
        if (t < anchors.size()) RequireUntouched(anchors[t]);
      });
    }

    const Batch batch = group_.Read(context, tables);
    std::vector<float*> tensors;
    for (const tf::TensorShape& shape : batch.output_shapes) {
      tensors.push_back(Data<float>(Output(context, tensors.size(), shape)));
    }
    std::vector<LookupOutput> outputs;
    for (const Group::Member& member : group_.members()) {
      const Feature& feature = batch.features[outputs.size()];
      LookupOutput& output = outputs.emplace_back();
      output.vectors = group_.VectorsIn(tensors[member.output], member);
      const int index = tensors.size() + member.rows;
      if (member.rows >= 0 && context->output_required(index)) {
        output.rows = Data<float>(Output(context, index, RowsShape(feature, member.width)));
      }
    }
    Lookup(tables, batch.features, outputs, workers);
  }

 private:
  const Group group_;
};
EV_REGISTER_KERNEL("EmbedVarLookup", LookupKernel);

// Neither gradient reads a table, so both can run where the loss is.
class GradientKernel : public Kernel {
 public:
  explicit GradientKernel(tf::OpKernelConstruction* context) : Kernel(context), group_(context) {}

 protected:
  // A feature's rows are left null where the caller has no need of them and passed a scalar.
  std::vector<Upstream> ReadUpstream(tf::OpKernelContext* context, const Batch& batch) const {
    const tf::OpInputList upstream = Inputs(context, "upstream"), rows = Inputs(context, "rows");
    std::vector<Upstream> lookups;
    for (const Group::Member& member : group_.members()) {
      const Feature& feature = batch.features[lookups.size()];
      const tf::Tensor& gradient = upstream[member.output];
      Require(gradient.shape() == batch.output_shapes[member.output],
              "The gradient of a lookup must have the shape of its output.");
      const bool needs_rows = member.rows >= 0 && NeedsRows(feature);
      Require(!needs_rows || rows[member.rows].shape() == RowsShape(feature, member.width),
              "The gradient of a lookup needs the rows that it read.");
      lookups.push_back({&feature, group_.VectorsIn(Data<float>(gradient), member),
                         needs_rows ? Data<float>(rows[member.rows]) : nullptr});
    }
    return lookups;
  }
  virtual bool NeedsRows(const Feature& feature) const = 0;

  const Group group_;
};

// Gives the values and indices of an IndexedSlices for each wanted table's anchor. The values are
// a packet. The indices are 0, but for a 1 under the header of a packet that is not finite: Keras
// looks for overflow in only the last row of each index.
REGISTER_OP("EmbedVarRowGradients")
    .EV_GROUP_SIGNATURE.Input("rows: R * float")
    .Input("upstream: O * float")
    .Output("packets: G * float")
    .Output("indices: G * int32")
    .Attr("G: int >= 1")
    .Attr("wanted: list(int)")
    .SetShapeFn([](InferenceContext* c) {
      for (int i = 0, count = c->num_outputs() / 2; i < count; ++i) {
        c->set_output(i, c->Matrix(c->UnknownDim(), kPacketWidth));
        c->set_output(count + i, c->Vector(c->UnknownDim()));
      }
      return absl::OkStatus();
    });

class RowGradientsKernel : public GradientKernel {
 public:
  explicit RowGradientsKernel(tf::OpKernelConstruction* context)
      : GradientKernel(context), wanted_(Attr<std::vector<int>>(context, "wanted")) {}

  void Run(tf::OpKernelContext* context, Workers workers) override {
    const std::vector<int64_t>& widths = group_.widths();
    const int count = wanted_.size();
    Require(2 * count == context->num_outputs(), "Each wanted table has two outputs.");
    const Batch batch = group_.Read(context);
    std::vector<std::vector<Upstream>> by_table(widths.size());
    for (const Upstream& lookup : ReadUpstream(context, batch)) {
      by_table[lookup.feature->table].push_back(lookup);
    }

    std::vector<PacketRequest> requests;
    for (int i = 0; i < count; ++i) {
      Require(static_cast<size_t>(wanted_[i]) < widths.size(), "A wanted table does not exist.");
      requests.push_back({&by_table[wanted_[i]], static_cast<size_t>(widths[wanted_[i]]),
                          context->output_required(count + i)});
    }
    // The context's own allocation calls are not for several threads.
    tf::Allocator* allocator = context->get_allocator({});
    std::vector<tf::Tensor> packets(count);
    const auto allocate = [&](size_t i, int64_t rows) {
      packets[i] = tf::Tensor(allocator, tf::DT_FLOAT, {rows, int64_t{kPacketWidth}});
      if (!packets[i].IsInitialized()) throw std::bad_alloc();
      return Data<float>(&packets[i]);
    };
    MakePackets(&requests, allocate, workers);

    for (int i = 0; i < count; ++i) {
      const int64_t rows = packets[i].dim_size(0);
      context->set_output(i, std::move(packets[i]));
      if (!requests[i].inspect) continue;
      int32_t* indices = Data<int32_t>(Output(context, count + i, {rows}));
      std::fill_n(indices, rows, 0);
      indices[0] = requests[i].overflowed;
    }
  }

 private:
  bool NeedsRows(const Feature& feature) const override { return feature.max_norm > 0; }

  const std::vector<int> wanted_;
};
EV_REGISTER_KERNEL("EmbedVarRowGradients", RowGradientsKernel);

REGISTER_OP("EmbedVarWeightGradients")
    .EV_GROUP_SIGNATURE.Input("rows: R * float")
    .Input("upstream: O * float")
    .Output("gradients: W * float")
    .SetShapeFn([](InferenceContext* c) {
      std::vector<tf::shape_inference::ShapeHandle> shapes;
      absl::Status status = c->input("weights", &shapes);
      return status.ok() ? c->set_output("gradients", shapes) : status;
    });

class WeightGradientsKernel : public GradientKernel {
  using GradientKernel::GradientKernel;

  void Run(tf::OpKernelContext* context, Workers workers) override {
    const Batch batch = group_.Read(context);
    const std::vector<Upstream> lookups = ReadUpstream(context, batch);
    const tf::OpInputList weights = Inputs(context, "weights");
    std::vector<float*> gradients;
    for (int i = 0; i < weights.size(); ++i) {
      gradients.push_back(Data<float>(Output(context, i, weights[i].shape())));
      std::fill_n(gradients[i], weights[i].NumElements(), 0.0f);
    }
    workers.ForEach(lookups.size(), [&](size_t f) {
      const Group::Member& member = group_.members()[f];
      const Feature& feature = batch.features[f];
      if (!feature.weights) return;
      const size_t offset = feature.weights - Data<float>(weights[member.weights]);
      WeightGradient(feature, member.width, lookups[f].rows, lookups[f].gradient,
                     gradients[member.weights] + offset, workers.ForShare(1, lookups.size()));
    });
  }

  bool NeedsRows(const Feature& feature) const override { return feature.weights != nullptr; }
};
EV_REGISTER_KERNEL("EmbedVarWeightGradients", WeightGradientsKernel);

}  // namespace
}  // namespace embedvar
