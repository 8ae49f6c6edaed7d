// The grouped update, and the norms that clipping needs before it.

#include "core/update.h"
#include "ops/kernel.h"

namespace embedvar {
namespace {

// Returns the step with its table and its gradient filled in.
TableStep StepOf(TableResource& resource, const tf::Tensor& packets) {
  About(resource.table.name(), [&] {
    Require(packets.dims() == 2 && packets.dim_size(1) == kPacketWidth,
            "it was given a gradient that is not a table's. Pair each gradient with its variable.");
  });
  return {&resource.table, Data<float>(packets), static_cast<size_t>(packets.dim_size(0))};
}

// `scales` has one number for all tables, or one for each.
REGISTER_OP("EmbedVarUpdate")
    .Input("tables: T * resource")
    .Input("packets: T * float")
    .Input("identity: int64")
    .Input("learning_rate: float")
    .Input("iterations: int64")
    .Input("scales: float")
    .Input("settings: double")
    .Attr("T: int >= 1")
    .Attr("optimizer: string")
    .Attr("setting_names: list(string)")
    .Attr("weight_decays: list(float)")
    .Attr("clip_value: float")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class UpdateKernel : public Kernel {
 public:
  explicit UpdateKernel(tf::OpKernelConstruction* context)
      : Kernel(context),
        optimizer_(Attr<std::string>(context, "optimizer")),
        setting_names_(Attr<std::vector<std::string>>(context, "setting_names")),
        weight_decays_(Attr<std::vector<float>>(context, "weight_decays")),
        clip_value_(Attr<float>(context, "clip_value")) {}

  void Run(tf::OpKernelContext* context, Workers workers) override {
    const std::vector<TablePtr> tables = FindTables(context, Inputs(context, "tables"));
    const int64_t count = tables.size();
    const auto input = [&](int i) -> const tf::Tensor& { return context->input(2 * count + i); };
    const tf::Tensor &scales = input(3), &settings = input(4);
    Require(static_cast<int64_t>(weight_decays_.size()) == count &&
                (scales.NumElements() == 1 || scales.NumElements() == count) &&
                settings.NumElements() == static_cast<int64_t>(setting_names_.size()),
            "Each table needs a scale and a weight decay, and each setting a name.");

    Optimizer optimizer{optimizer_,
                        static_cast<uint64_t>(Scalar<int64_t>(input(0), "identity")),
                        {},
                        Scalar<float>(input(1), "learning_rate"),
                        Scalar<int64_t>(input(2), "iterations")};
    for (size_t i = 0; i < setting_names_.size(); ++i) {
      optimizer.settings[setting_names_[i]] = Data<double>(settings)[i];
    }
    std::vector<TableStep> steps;
    for (int t = 0; t < count; ++t) {
      TableStep& step = steps.emplace_back(StepOf(*tables[t], context->input(count + t)));
      step.scale = Data<float>(scales)[t % scales.NumElements()];
      step.clip_value = clip_value_;
      step.weight_decay = weight_decays_[t];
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
EV_REGISTER_KERNEL("EmbedVarUpdate", UpdateKernel);

// The squared norm of each table's summed gradient times `scale`, over its finite keys.
REGISTER_OP("EmbedVarSquaredNorms")
    .Input("tables: T * resource")
    .Input("packets: T * float")
    .Input("scale: float")
    .Output("squared_norms: float")
    .Attr("T: int >= 1")
    .SetShapeFn([](tf::shape_inference::InferenceContext* c) {
      c->set_output(0, c->Vector(c->num_inputs() / 2));
      return absl::OkStatus();
    });

class SquaredNormsKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Workers workers) override {
    const std::vector<TablePtr> tables = FindTables(context, Inputs(context, "tables"));
    const int64_t count = tables.size();
    const float scale = Scalar<float>(context->input(2 * count), "scale");
    float* norms = Data<float>(Output(context, 0, {count}));
    std::vector<TableStep> steps;
    std::vector<size_t> costs;
    for (int t = 0; t < count; ++t) {
      steps.push_back(StepOf(*tables[t], context->input(count + t)));
      costs.push_back(steps[t].packet_rows * kPacketWidth);
    }
    workers.ForEachByCost(costs, [&](size_t t, Workers helpers) {
      const Table& table = *steps[t].table;
      About(table.name(), [&] {
        const MergedGradient merged(steps[t].packets, steps[t].packet_rows, table.width(), helpers);
        norms[t] = merged.SquaredNorm(scale);
      });
    });
  }
};
EV_REGISTER_KERNEL("EmbedVarSquaredNorms", SquaredNormsKernel);

}  // namespace
}  // namespace embedvar
