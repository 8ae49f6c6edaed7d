// Saving tables in TensorFlow checkpoints, whole or as deltas, and restoring them.

#include <set>

#include "ops/bundle.h"
#include "tensorflow/core/platform/path.h"

namespace embedvar {
namespace {

using tf::shape_inference::NoOutputs;

// A kernel that moves each of its tables to or from the entries under one key of a checkpoint.
// `follower` is 0, or the id of a manager that will want deltas from this checkpoint on.
#define EV_CHECKPOINT_SIGNATURE      \
  Input("prefix: string")            \
      .Input("keys: string")         \
      .Input("follower: int64")      \
      .Input("tables: T * resource") \
      .Attr("T: int >= 1")           \
      .SetShapeFn(NoOutputs)

struct CheckpointInputs {
  explicit CheckpointInputs(tf::OpKernelContext* context)
      : prefix(Scalar<tf::tstring>(context->input(0), "prefix")),
        keys(Data<tf::tstring>(context->input(1))),
        follower(Scalar<int64_t>(context->input(2), "follower")),
        tables(FindTables(context, Inputs(context, "tables"))) {
    Require(context->input(1).NumElements() == static_cast<int64_t>(tables.size()),
            "Each table needs a key.");
  }

  template <class Move>
  void ForEachTable(const Move& move) const {
    for (size_t t = 0; t < tables.size(); ++t) {
      Table& table = tables[t]->table;
      const SavePoint here{0, std::string(tf::io::Basename(prefix)), keys[t]};
      About(table.name(), [&] { move(table, here); });
    }
  }

  const std::string prefix;
  const tf::tstring* const keys;
  const uint64_t follower;
  const std::vector<TablePtr> tables;
};

// Writes a bundle at `part`, which TensorFlow will merge into the checkpoint at `prefix`.
REGISTER_OP("EmbedVarSave").EV_CHECKPOINT_SIGNATURE.Input("part: string").Input("delta: bool");

class SaveKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Workers workers) override {
    const CheckpointInputs inputs(context);
    const int last = context->num_inputs() - 1;
    const bool delta = Scalar<bool>(context->input(last), "delta");
    DeleteStrayShards(context->env(), inputs.prefix);
    NewBundle bundle(context->env(), Scalar<tf::tstring>(context->input(last - 1), "part"));
    inputs.ForEachTable([&](Table& table, const SavePoint& here) {
      Table::ChunkRequest request{kFrameBytes};
      request.link = [&](const SealedSegment& segment) { return bundle.Link(here.key, segment); };
      std::optional<FollowedStream> followed;
      if (inputs.follower != 0) followed.emplace(&table, inputs.follower, here, delta);
      Cursor cursor = {};
      size_t number = 0;
      const auto read = [&]() -> std::optional<std::string> {
        if (cursor.finished) return {};
        return followed ? followed->ReadFrame(request, MaskedCrc32c, &cursor)
                        : ReadFrame(table, request, MaskedCrc32c, &cursor);
      };
      workers.Pipeline(
          read, [&](const std::string& frame) { bundle.Add(FrameKey(here.key, number++), frame); });
    });
    bundle.Finish();
  }
};
EV_REGISTER_KERNEL("EmbedVarSave", SaveKernel);

struct SavedFrame {
  explicit SavedFrame(const Extent& extent)
      : path(extent.path()),
        bytes(extent.ReadAll()),
        frame({bytes.data(), extent.size()}, MaskedCrc32c) {}

  std::string path;
  Scratch<char> bytes;
  Frame frame;
};

std::optional<SavedFrame> LoadFrame(SavedBundle* bundle, const std::string& key, size_t number) {
  const std::optional<Extent> extent = bundle->Find(FrameKey(key, number));
  if (!extent) return {};
  return AboutFile(extent->path(), [&] { return SavedFrame(*extent); });
}

// Returns the prefix and key of each stream that a table needs, from the last back to a whole one.
std::vector<std::pair<std::string, std::string>> ChainOf(tf::Env* env, const std::string& prefix,
                                                         const std::string& key) {
  std::vector<std::pair<std::string, std::string>> chain = {{prefix, key}};
  std::set<std::string> seen;
  for (size_t k = 0; k < chain.size(); ++k) {
    const auto [path, table_key] = chain[k];
    if (!seen.insert(path).second) Fail(Fault::kDamaged, "'", path, "' is its own ancestor.");
    SavedBundle bundle(env, path);
    const std::optional<SavedFrame> first = LoadFrame(&bundle, table_key, 0);
    if (!first)
      Fail(Fault::kDamaged, "'", path, "' is damaged, or has no table '", table_key, "'.");
    if (first->frame.kind != Frame::kDelta) break;
    const SavePoint& parent = first->frame.parent;
    chain.emplace_back(tf::io::JoinPath(tf::io::Dirname(prefix), parent.file), parent.key);
  }
  return chain;
}

void TakeStream(SavedBundle* bundle, const std::string& key, Restorer* restorer, Workers workers) {
  std::vector<uint64_t> sizes;
  while (const auto extent = bundle->Find(SegmentKey(key, sizes.size())))
    sizes.push_back(extent->size());
  restorer->ExpectSegments(sizes);
  size_t frames = 0;
  workers.Pipeline([&] { return LoadFrame(bundle, key, frames++); },
                   [&](const SavedFrame& saved) {
                     AboutFile(saved.path, [&] { restorer->Take(saved.frame); });
                   });
  for (uint32_t number = 0; const size_t size = restorer->RecordSize(number); ++number) {
    const std::optional<Extent> extent = bundle->Find(SegmentKey(key, number));
    AboutFile(extent->path(), [&] {
      extent->ForPieces(size, [&](std::string_view piece) {
        restorer->TakeRecords(number, piece, MaskedCrc32c);
      });
    });
  }
  AboutFile(bundle->prefix(), [&] { restorer->RequireComplete(); });
}

REGISTER_OP("EmbedVarRestore").EV_CHECKPOINT_SIGNATURE.Input("resize: bool");

class RestoreKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Workers workers) override {
    const CheckpointInputs inputs(context);
    const bool resize = Scalar<bool>(context->input(context->num_inputs() - 1), "resize");
    inputs.ForEachTable([&](Table& table, SavePoint here) {
      const auto chain = ChainOf(context->env(), inputs.prefix, here.key);
      Restorer restorer(&table, resize);
      for (auto link = chain.rbegin(); link != chain.rend(); ++link) {
        SavedBundle bundle(context->env(), link->first);
        TakeStream(&bundle, link->second, &restorer, workers);
      }
      here.stream_id = AboutFile(inputs.prefix, [&] { return restorer.Finish(); });
      if (inputs.follower != 0 && restorer.exact()) table.Follow(inputs.follower, here);
    });
  }
};
EV_REGISTER_KERNEL("EmbedVarRestore", RestoreKernel);

REGISTER_OP("EmbedVarUnfollow")
    .Input("table: resource")
    .Input("follower: int64")
    .SetShapeFn(NoOutputs);

class UnfollowKernel : public TableKernel {
  using TableKernel::TableKernel;

  void Use(tf::OpKernelContext* context, TableResource& resource) override {
    resource.table.Unfollow(Scalar<int64_t>(context->input(1), "follower"));
  }
};
EV_REGISTER_KERNEL("EmbedVarUnfollow", UnfollowKernel);

// These two stand in for TensorFlow's reader, which trusts the shapes that an index gives.
REGISTER_OP("EmbedVarListEntries")
    .Input("prefix: string")
    .Output("keys: string")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::UnknownShape);

class ListEntriesKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Workers) override {
    const auto keys =
        SavedBundle(context->env(), Scalar<tf::tstring>(context->input(0), "prefix")).Keys();
    std::copy(keys.begin(), keys.end(),
              Data<tf::tstring>(Output(context, 0, {int64_t(keys.size())})));
  }
};
EV_REGISTER_KERNEL("EmbedVarListEntries", ListEntriesKernel);

REGISTER_OP("EmbedVarReadEntry")
    .Input("prefix: string")
    .Input("key: string")
    .Output("bytes: string")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::ScalarShape);

class ReadEntryKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Workers) override {
    SavedBundle bundle(context->env(), Scalar<tf::tstring>(context->input(0), "prefix"));
    const std::string key = Scalar<tf::tstring>(context->input(1), "key");
    const std::optional<Extent> extent = bundle.Find(key);
    if (!extent) Fail(Fault::kDamaged, "'", bundle.prefix(), "' has no entry '", key, "'.");
    const Scratch<char> bytes = AboutFile(extent->path(), [&] { return extent->ReadAll(); });
    Data<tf::tstring>(Output(context, 0, {}))->assign(bytes.data(), extent->size());
  }
};
EV_REGISTER_KERNEL("EmbedVarReadEntry", ReadEntryKernel);

}  // namespace
}  // namespace embedvar
