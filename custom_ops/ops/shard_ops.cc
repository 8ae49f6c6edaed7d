// Dividing a table among servers, and moving buckets from one to another.

#include <algorithm>

#include "ops/kernel.h"

namespace embedvar {
namespace {

using tf::shape_inference::NoOutputs;

REGISTER_OP("EmbedVarBuckets")
    .Input("keys: int64")
    .Output("buckets: int32")
    .SetShapeFn(tf::shape_inference::UnchangedShape);

class BucketsKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Workers) override {
    const auto [keys, count] = SpanOf<int64_t>(context->input(0));
    std::transform(keys, keys + count, Data<int32_t>(Output(context, 0, context->input(0).shape())),
                   BucketOf);
  }
};
EV_REGISTER_KERNEL("EmbedVarBuckets", BucketsKernel);

// Gives the name of the device that runs it.
REGISTER_OP("EmbedVarTask")
    .Output("device: string")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::ScalarShape);

class TaskKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Workers) override {
    *Data<tf::tstring>(Output(context, 0, {})) = context->device()->attributes().name();
  }
};
EV_REGISTER_KERNEL("EmbedVarTask", TaskKernel);

// Makes each table the shard of `server`, and erases whatever else it holds.
REGISTER_OP("EmbedVarKeep")
    .Input("tables: T * resource")
    .Input("server: int32")
    .Input("owners: int32")
    .Attr("T: int >= 1")
    .SetShapeFn(NoOutputs);

class KeepKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Workers workers) override {
    const std::vector<TablePtr> tables = FindTables(context, Inputs(context, "tables"));
    const int32_t server = Scalar<int32_t>(context->input(tables.size()), "server");
    const auto [owners, size] = SpanOf<int32_t>(context->input(tables.size() + 1));
    Require(size == kBuckets, "Each bucket needs an owner.");
    Share share;
    for (size_t bucket = 0; bucket < kBuckets; ++bucket) {
      share.buckets[bucket] = owners[bucket] == server;
      share.before += owners[bucket] < server;
    }
    workers.ForEach(tables.size(), [&](size_t t) {
      About(tables[t]->table.name(), [&] { tables[t]->table.Keep(share); });
    });
  }
};
EV_REGISTER_KERNEL("EmbedVarKeep", KeepKernel);

// Gives each table a new handle. Graphs that were traced for another division of the buckets have
// the old one, and so fail rather than read or train a key on the wrong server.
REGISTER_OP("EmbedVarRename")
    .Input("tables: T * resource")
    .Output("renamed: T * resource")
    .Attr("T: int >= 1")
    .SetShapeFn(tf::shape_inference::UnknownShape);

class RenameKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Workers) override {
    std::vector<TablePtr> tables = FindTables(context, Inputs(context, "tables"));
    for (size_t t = 0; t < tables.size(); ++t) {
      tf::ResourceHandle& renamed = *Data<tf::ResourceHandle>(Output(context, t, {}));
      renamed = HandleIn(context->input(t));
      renamed.set_name(std::to_string(RandomBits()));
      Check(tf::CreateResource(context, renamed, tables[t].release()));
      Check(tf::DeleteResource(context, HandleIn(context->input(t))));
    }
  }
};
EV_REGISTER_KERNEL("EmbedVarRename", RenameKernel);

// Adds what another shard read out. An origin frame starts the table afresh.
REGISTER_OP("EmbedVarTakeFrames")
    .Input("table: resource")
    .Input("frames: string")
    .SetShapeFn(NoOutputs);

class TakeFramesKernel : public TableKernel {
  using TableKernel::TableKernel;

  void Use(tf::OpKernelContext* context, TableResource& resource) override {
    Table& table = resource.table;
    const auto [frames, count] = SpanOf<tf::tstring>(context->input(1));
    for (size_t i = 0; i < count; ++i) {
      const Frame frame({frames[i].data(), frames[i].size()}, MaskedCrc32c);
      Require(
          frame.kind != Frame::kDelta && frame.width == table.width() && frame.linked.count == 0,
          "it was sent a frame that is not from one of its shards.");
      if (frame.kind == Frame::kOrigin) {
        table.FinishRestore(table.BeginRestore(frame.origin).first);
      } else {
        table.RestoreChunk(table.generation(), frame.progress, frame.rows, {}, frame.cells);
      }
    }
  }
};
EV_REGISTER_KERNEL("EmbedVarTakeFrames", TakeFramesKernel);

}  // namespace
}  // namespace embedvar
