// The grouped update, in one process and on a cluster, and the norms that clipping needs before it.

#include "core/update.h"
#include "ops/kernel.h"

namespace embedvar {
namespace {

using tf::shape_inference::InferenceContext;

// The op's `packets`, with their tables' names and widths. A worker of a cluster has no tables, and
// is told those by attributes.
class PacketsKernel : public Kernel {
 public:
  explicit PacketsKernel(tf::OpKernelConstruction* context) : Kernel(context) {
    if (!context->HasAttr("widths")) return;
    names_ = Attr<std::vector<std::string>>(context, "table_names");
    widths_ = Attr<std::vector<int64_t>>(context, "widths");
  }

 protected:
  // `scales` has one number for all tables, or one for each.
  std::vector<TablePackets> ReadPackets(tf::OpKernelContext* context, const tf::Tensor& scales,
                                        const std::vector<TablePtr>& tables = {}) const {
    const tf::OpInputList inputs = Inputs(context, "packets");
    const size_t count = inputs.size(), scale_count = scales.NumElements();
    Require((scale_count == 1 || scale_count == count) &&
                (tables.size() == count || (names_.size() == count && widths_.size() == count)),
            "Each table needs a name, a width and a scale.");
    std::vector<TablePackets> all;
    for (size_t t = 0; t < count; ++t) {
      const std::string& name = tables.empty() ? names_[t] : tables[t]->table.name();
      const size_t width = tables.empty() ? widths_[t] : tables[t]->table.width();
      ValidateWidth(width);
      Require(inputs[t].dims() == 2 && inputs[t].dim_size(1) == kPacketWidth, "Table '", name,
              "': it was given a gradient that is not a table's. Pair each gradient with its ",
              "variable.");
      all.push_back({name, width, Data<float>(inputs[t]), size_t(inputs[t].dim_size(0)),
                     Data<float>(scales)[t % scale_count]});
    }
    return all;
  }

 private:
  std::vector<std::string> names_;
  std::vector<int64_t> widths_;
};

#define EV_STEP_INPUTS               \
  Input("packets: T * float")        \
      .Input("identity: int64")      \
      .Input("learning_rate: float") \
      .Input("iterations: int64")    \
      .Input("scales: float")        \
      .Input("settings: double")

const tf::Tensor& InputCalled(tf::OpKernelContext* context, const char* name) {
  const tf::Tensor* tensor;
  Check(context->input(name, &tensor));
  return *tensor;
}

StepNumbers ReadNumbers(tf::OpKernelContext* context) {
  return {static_cast<uint64_t>(Scalar<int64_t>(InputCalled(context, "identity"), "identity")),
          Scalar<int64_t>(InputCalled(context, "iterations"), "iterations"),
          Scalar<float>(InputCalled(context, "learning_rate"), "learning_rate"),
          SpanOf<double>(InputCalled(context, "settings"))};
}

#define EV_FORMULA_ATTRIBUTES              \
  Attr("T: int >= 1")                      \
      .Attr("optimizer: string")           \
      .Attr("setting_names: list(string)") \
      .Attr("weight_decays: list(float)")  \
      .Attr("clip_value: float")

class Formula {
 public:
  explicit Formula(tf::OpKernelConstruction* context)
      : optimizer_(Attr<std::string>(context, "optimizer")),
        setting_names_(Attr<std::vector<std::string>>(context, "setting_names")),
        weight_decays_(Attr<std::vector<float>>(context, "weight_decays")),
        clip_value_(Attr<float>(context, "clip_value")) {}

  void Apply(const StepNumbers& numbers, std::vector<TableStep> steps, Workers workers) const {
    Require(weight_decays_.size() == steps.size() && numbers.settings.size == setting_names_.size(),
            "Each table needs a weight decay, and each setting a name.");
    Optimizer optimizer{
        optimizer_, numbers.identity, {}, numbers.learning_rate, numbers.iterations};
    for (size_t i = 0; i < setting_names_.size(); ++i) {
      optimizer.settings[setting_names_[i]] = numbers.settings.data[i];
    }
    for (size_t t = 0; t < steps.size(); ++t) {
      steps[t].clip_value = clip_value_;
      steps[t].weight_decay = weight_decays_[t];
    }
    ApplyStep(optimizer, &steps, workers);
    for (const TableStep& step : steps) {
      if (!step.first_non_finite) continue;
      LOG(WARNING)
          << "Table '" << step.table->name() << "' skipped keys whose gradient was not "
          << "finite. `table.stats()['non_finite_keys']` counts them; this is logged once.";
    }
  }

 private:
  const std::string optimizer_;
  const std::vector<std::string> setting_names_;
  const std::vector<float> weight_decays_;
  const float clip_value_;
};

REGISTER_OP("EmbedVarUpdate")
    .Input("tables: T * resource")
    .EV_STEP_INPUTS.EV_FORMULA_ATTRIBUTES.SetShapeFn(tf::shape_inference::NoOutputs);

class UpdateKernel : public PacketsKernel {
 public:
  explicit UpdateKernel(tf::OpKernelConstruction* context)
      : PacketsKernel(context), formula_(context) {}

  void Run(tf::OpKernelContext* context, Workers workers) override {
    const std::vector<TablePtr> tables = FindTables(context, Inputs(context, "tables"));
    std::vector<TableStep> steps;
    for (const TablePackets& given : ReadPackets(context, InputCalled(context, "scales"), tables)) {
      steps.push_back(
          {&tables[steps.size()]->table, given.packets, given.packet_rows, given.scale});
    }
    formula_.Apply(ReadNumbers(context), std::move(steps), workers);
  }

 private:
  const Formula formula_;
};
EV_REGISTER_KERNEL("EmbedVarUpdate", UpdateKernel);

// On a cluster, an update is this op on the worker and the next on each server.
REGISTER_OP("EmbedVarScatter")
    .EV_STEP_INPUTS.Input("owners: int32")
    .Output("messages: S * int64")
    .Attr("T: int >= 1")
    .Attr("S: int >= 1")
    .Attr("table_names: list(string)")
    .Attr("widths: list(int)")
    .SetShapeFn(tf::shape_inference::UnknownShape);

class ScatterKernel : public PacketsKernel {
  using PacketsKernel::PacketsKernel;

  void Run(tf::OpKernelContext* context, Workers workers) override {
    Scatter(ReadNumbers(context), ReadPackets(context, InputCalled(context, "scales")),
            OwnersIn(context, context->num_outputs()), WordOutputs(context), workers);
  }
};
EV_REGISTER_KERNEL("EmbedVarScatter", ScatterKernel);

REGISTER_OP("EmbedVarUpdateShards")
    .Input("tables: T * resource")
    .Input("message: int64")
    .EV_FORMULA_ATTRIBUTES.SetShapeFn(tf::shape_inference::NoOutputs);

class UpdateShardsKernel : public Kernel {
 public:
  explicit UpdateShardsKernel(tf::OpKernelConstruction* context)
      : Kernel(context), formula_(context) {}

  void Run(tf::OpKernelContext* context, Workers workers) override {
    const std::vector<TablePtr> tables = FindTables(context, Inputs(context, "tables"));
    std::vector<TableStep> steps;
    for (const TablePtr& resource : tables) steps.push_back({&resource->table, nullptr, 0});
    const StepNumbers numbers =
        ReadMessage(SpanOf<int64_t>(InputCalled(context, "message")), &steps);
    formula_.Apply(numbers, std::move(steps), workers);
  }

 private:
  const Formula formula_;
};
EV_REGISTER_KERNEL("EmbedVarUpdateShards", UpdateShardsKernel);

// Both give the squared norm of each table's summed gradient times `scale`, over its finite keys.
#define EV_NORMS_SIGNATURE                            \
  Input("packets: T * float")                         \
      .Input("scale: float")                          \
      .Output("squared_norms: float")                 \
      .Attr("T: int >= 1")                            \
      .SetShapeFn([](InferenceContext* c) {           \
        c->set_output(0, c->Vector(c->UnknownDim())); \
        return absl::OkStatus();                      \
      })
REGISTER_OP("EmbedVarSquaredNorms").Input("tables: T * resource").EV_NORMS_SIGNATURE;
REGISTER_OP("EmbedVarSquaredNormsOnWorker")
    .EV_NORMS_SIGNATURE.Attr("table_names: list(string)")
    .Attr("widths: list(int)");

class SquaredNormsKernel : public PacketsKernel {
  using PacketsKernel::PacketsKernel;

  void Run(tf::OpKernelContext* context, Workers workers) override {
    std::vector<TablePtr> tables;
    if (context->input_dtype(0) == tf::DT_RESOURCE)
      tables = FindTables(context, Inputs(context, "tables"));
    const std::vector<TablePackets> all =
        ReadPackets(context, InputCalled(context, "scale"), tables);
    float* norms = Data<float>(Output(context, 0, {static_cast<int64_t>(all.size())}));
    std::vector<size_t> costs;
    for (const TablePackets& given : all) costs.push_back(given.packet_rows * kPacketWidth);
    workers.ForEachByCost(costs, [&](size_t t, Workers helpers) {
      About(all[t].name, [&] {
        const MergedGradient merged(all[t].packets, all[t].packet_rows, all[t].width, helpers);
        norms[t] = merged.SquaredNorm(all[t].scale);
      });
    });
  }
};
EV_REGISTER_KERNEL("EmbedVarSquaredNorms", SquaredNormsKernel);
EV_REGISTER_KERNEL("EmbedVarSquaredNormsOnWorker", SquaredNormsKernel);

}  // namespace
}  // namespace embedvar
