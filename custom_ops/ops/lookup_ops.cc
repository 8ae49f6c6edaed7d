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

// Keeps the op's `tables` alive.
class TablesToRead {
 public:
  TablesToRead(tf::OpKernelContext* context, const std::vector<int64_t>& widths)
      : resources_(FindTables(context, Inputs(context, "tables"))) {
    Require(resources_.size() == widths.size(), "Each table needs a width.");
    tables.reserve(widths.size());
    for (size_t t = 0; t < widths.size(); ++t) {
      const Table& table = *tables.emplace_back(&resources_[t]->table);
      Require(static_cast<int64_t>(table.width()) == widths[t], "Table '", table.name(),
              "': it has width ", table.width(), ", not ", widths[t], ".");
    }
  }

  void RequireUntouched(size_t table, const tf::Tensor& anchor) const {
    About(tables.at(table)->name(), [&] { embedvar::RequireUntouched(anchor); });
  }

  std::vector<const Table*> tables;

 private:
  std::vector<TablePtr> resources_;
};

// Allocates the op's `outputs` and `rows`.
std::vector<LookupOutput> OutputsOf(tf::OpKernelContext* context, const Group& group,
                                    const Batch& batch) {
  std::vector<float*> tensors;
  tensors.reserve(batch.output_shapes.size());
  for (const tf::TensorShape& shape : batch.output_shapes) {
    tensors.push_back(Data<float>(Output(context, tensors.size(), shape)));
  }
  std::vector<LookupOutput> outputs;
  outputs.reserve(batch.features.size());
  for (const Group::Member& member : group.members()) {
    const Feature& feature = batch.features[outputs.size()];
    LookupOutput& output = outputs.emplace_back();
    output.vectors = group.VectorsIn(tensors[member.output], member);
    const int index = tensors.size() + member.rows;
    if (member.rows >= 0 && context->output_required(index)) {
      output.rows = Data<float>(Output(context, index, RowsShape(feature, member.width)));
    }
  }
  return outputs;
}

class GroupKernel : public Kernel {
 public:
  explicit GroupKernel(tf::OpKernelConstruction* context) : Kernel(context), group_(context) {}

 protected:
  const Group group_;
};

class LookupKernel : public GroupKernel {
  using GroupKernel::GroupKernel;

  void Run(tf::OpKernelContext* context, Workers workers) override {
    const TablesToRead found(context, group_.widths());
    const tf::OpInputList anchors = Inputs(context, "anchors");
    for (int t = 0; t < anchors.size(); ++t) found.RequireUntouched(t, anchors[t]);
    const Batch batch = group_.Read(context, found.tables);
    Lookup(found.tables, batch.features, OutputsOf(context, group_, batch), workers);
  }
};
EV_REGISTER_KERNEL("EmbedVarLookup", LookupKernel);

// On a cluster, a lookup is these three ops. core/exchange.h describes what passes between them.
REGISTER_OP("EmbedVarRoute")
    .EV_GROUP_SIGNATURE.Input("owners: int32")
    .Output("requests: S * int64")
    .Output("numbers: uint32")
    .Attr("S: int >= 1")
    .SetShapeFn(tf::shape_inference::UnknownShape);

class RouteKernel : public GroupKernel {
  using GroupKernel::GroupKernel;

  void Run(tf::OpKernelContext* context, Workers workers) override {
    const int servers = context->num_outputs() - 1;
    const Batch batch = group_.Read(context);
    tf::Tensor* numbers = Output(context, servers, {int64_t(IdCount(batch.features))});
    Route(batch.features, group_.widths().size(), OwnersIn(context, servers), WordOutputs(context),
          Data<uint32_t>(numbers), workers);
  }
};
EV_REGISTER_KERNEL("EmbedVarRoute", RouteKernel);

// `anchors` are those that lie on this server, and `anchored` their tables.
REGISTER_OP("EmbedVarFetch")
    .Input("tables: T * resource")
    .Input("anchors: A * float")
    .Input("request: int64")
    .Output("answer: float")
    .Attr("T: int >= 1")
    .Attr("A: int >= 0")
    .Attr("widths: list(int)")
    .Attr("anchored: list(int)")
    .SetShapeFn(tf::shape_inference::UnknownShape);

class FetchKernel : public Kernel {
 public:
  explicit FetchKernel(tf::OpKernelConstruction* context)
      : Kernel(context),
        widths_(Attr<std::vector<int64_t>>(context, "widths")),
        anchored_(Attr<std::vector<int64_t>>(context, "anchored")) {}

  void Run(tf::OpKernelContext* context, Workers workers) override {
    const TablesToRead found(context, widths_);
    const tf::OpInputList anchors = Inputs(context, "anchors");
    for (int a = 0; a < anchors.size(); ++a) found.RequireUntouched(anchored_.at(a), anchors[a]);
    const auto allocate = [&](int64_t size) { return Data<float>(Output(context, 0, {size})); };
    Fetch(found.tables, SpanOf<int64_t>(context->input(context->num_inputs() - 1)), allocate,
          workers);
  }

 private:
  const std::vector<int64_t> widths_, anchored_;
};
EV_REGISTER_KERNEL("EmbedVarFetch", FetchKernel);

REGISTER_OP("EmbedVarAssemble")
    .Input("answers: S * float")
    .EV_GROUP_SIGNATURE.Input("requests: S * int64")
    .Input("numbers: uint32")
    .Output("outputs: O * float")
    .Output("rows: R * float")
    .Attr("S: int >= 1")
    .SetShapeFn(tf::shape_inference::UnknownShape);

class AssembleKernel : public GroupKernel {
  using GroupKernel::GroupKernel;

  void Run(tf::OpKernelContext* context, Workers workers) override {
    std::vector<Span<const int64_t>> requests;
    std::vector<Span<const float>> answers;
    for (const tf::Tensor& x : Inputs(context, "requests")) requests.push_back(SpanOf<int64_t>(x));
    for (const tf::Tensor& x : Inputs(context, "answers")) answers.push_back(SpanOf<float>(x));
    const Batch batch = group_.Read(context);
    Assemble(batch.features, group_.widths(), requests, answers,
             SpanOf<uint32_t>(context->input(context->num_inputs() - 1)),
             OutputsOf(context, group_, batch), workers);
  }
};
EV_REGISTER_KERNEL("EmbedVarAssemble", AssembleKernel);

// Neither gradient reads a table, so both can run where the loss is.
class GradientKernel : public GroupKernel {
 public:
  using GroupKernel::GroupKernel;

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
