// The row stream as tensors of frames, and as entries of a TensorFlow checkpoint.

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "ops/kernel.h"
#include "tensorflow/core/util/tensor_bundle/tensor_bundle.h"

namespace embedvar {
namespace {

using tf::shape_inference::NoOutputs;
using tf::shape_inference::UnknownShape;

constexpr int64_t kCursorSize = sizeof(Cursor) / sizeof(int64_t);
constexpr size_t kCheckpointFrameBytes = 4 << 20;

// Reads up to `max_frames` from `cursor`, which is four zeros at the start and ends in a 1 at the
// end.
REGISTER_OP("EmbedVarReadFrames")
    .Input("table: resource")
    .Input("cursor: int64")
    .Input("max_frames: int64")
    .Input("max_bytes: int64")
    .Output("frames: string")
    .Output("next_cursor: int64")
    .Attr("values_only: bool")
    .SetShapeFn(UnknownShape);

class ReadFramesKernel : public TableKernel {
 public:
  explicit ReadFramesKernel(tf::OpKernelConstruction* context)
      : TableKernel(context),
        detail_(Attr<bool>(context, "values_only") ? Table::Detail::kValuesOnly
                                                   : Table::Detail::kEverything) {}

  void Use(tf::OpKernelContext* context, TableResource& resource) override {
    Cursor cursor;
    Require(context->input(1).NumElements() == kCursorSize, "`cursor` has the wrong size.");
    std::memcpy(&cursor, context->input(1).data(), sizeof(cursor));
    const uint64_t max_frames = Scalar<int64_t>(context->input(2), "max_frames");
    const int64_t max_bytes = Scalar<int64_t>(context->input(3), "max_bytes");
    Require(max_bytes > 0, "`max_bytes` must be positive. Received: ", max_bytes);
    std::vector<tf::tstring> frames;
    while (!cursor.finished && frames.size() < max_frames) {
      frames.emplace_back(ReadFrame(resource.table, detail_, max_bytes, Crc32c, &cursor));
    }
    std::move(frames.begin(), frames.end(),
              Data<tf::tstring>(Output(context, 0, {static_cast<int64_t>(frames.size())})));
    std::memcpy(Output(context, 1, {kCursorSize})->data(), &cursor, sizeof(cursor));
  }

 private:
  const Table::Detail detail_;
};
EV_REGISTER_KERNEL("EmbedVarReadFrames", ReadFramesKernel);

// A stream may come in several calls, of which the first and the last say so.
REGISTER_OP("EmbedVarRestoreFrames")
    .Input("table: resource")
    .Input("frames: string")
    .Attr("first: bool")
    .Attr("last: bool")
    .SetShapeFn(NoOutputs);

class RestoreFramesKernel : public TableKernel {
 public:
  explicit RestoreFramesKernel(tf::OpKernelConstruction* context)
      : TableKernel(context),
        first_(Attr<bool>(context, "first")),
        last_(Attr<bool>(context, "last")) {}

  void Use(tf::OpKernelContext* context, TableResource& resource) override {
    const tf::Tensor& frames = context->input(1);
    const std::lock_guard lock(resource.restorer_mutex);
    if (first_) resource.restorer = Restorer(&resource.table);
    for (int64_t i = 0; i < frames.NumElements(); ++i) {
      const tf::tstring& frame = Data<tf::tstring>(frames)[i];
      resource.restorer.Take(Frame({frame.data(), frame.size()}, Crc32c));
    }
    if (last_) resource.restorer.Finish();
  }

 private:
  const bool first_, last_;
};
EV_REGISTER_KERNEL("EmbedVarRestoreFrames", RestoreFramesKernel);

// The outputs are those that EmbedVarWrite takes. A stream's first frame gives no keys.
REGISTER_OP("EmbedVarDecodeFrame")
    .Input("frame: string")
    .Output("keys: int64")
    .Output("frequencies: int64")
    .Output("versions: int64")
    .Output("values: float")
    .Output("slots: float")
    .Output("slot_names: string")
    .Output("slot_widths: int64")
    .SetShapeFn(UnknownShape);

class DecodeFrameKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Workers) override {
    const tf::tstring& bytes = Scalar<tf::tstring>(context->input(0), "frame");
    const Frame frame({bytes.data(), bytes.size()}, Crc32c);
    const Rows& rows = frame.rows;
    const std::vector<Slot>& slots = frame.progress.slots;
    const auto give = [&](int index, const auto* data, auto otherwise, std::vector<int64_t> sizes) {
      tf::Tensor* tensor = Output(context, index, ShapeOf(sizes));
      auto* out = Data<decltype(otherwise)>(tensor);
      data ? std::copy_n(data, tensor->NumElements(), out)
           : std::fill_n(out, tensor->NumElements(), otherwise);
    };
    const int64_t count = rows.count, total = count + rows.waiting, slot_count = slots.size();
    give(0, rows.keys, int64_t{0}, {total});
    give(1, rows.frequencies, int64_t{0}, {total});
    give(2, rows.versions, kNeverTrained, {total});
    give(3, rows.values, 0.0f, {count, static_cast<int64_t>(frame.width)});
    give(4, rows.slots, 0.0f, {count, static_cast<int64_t>(TotalWidth(slots))});
    tf::tstring* names = Data<tf::tstring>(Output(context, 5, {slot_count}));
    int64_t* widths = Data<int64_t>(Output(context, 6, {slot_count}));
    for (const Slot& slot : slots) *names++ = slot.name, *widths++ = slot.width;
  }
};
EV_REGISTER_KERNEL("EmbedVarDecodeFrame", DecodeFrameKernel);

std::string FrameKey(const tf::tstring& table_key, int64_t number) {
  return absl::StrCat(std::string(table_key), "/.FRAMES/", number);
}

// A kernel that moves each of its tables to or from the entries under one key of a checkpoint.
class BundleKernel : public Kernel {
 public:
  using Kernel::Kernel;

 protected:
  static std::string Prefix(tf::OpKernelContext* context) {
    return Scalar<tf::tstring>(context->input(0), "prefix");
  }

  template <class Move>
  static void ForEachTable(tf::OpKernelContext* context, const Move& move) {
    const std::vector<TablePtr> tables = FindTables(context, Inputs(context, "tables"));
    const tf::Tensor& keys = context->input(1);
    Require(keys.NumElements() == static_cast<int64_t>(tables.size()), "Each table needs a key.");
    for (size_t t = 0; t < tables.size(); ++t) {
      About(tables[t]->table.name() + "' in checkpoint '" + Prefix(context),
            [&] { move(tables[t]->table, Data<tf::tstring>(keys)[t]); });
    }
  }
};

REGISTER_OP("EmbedVarSave")
    .Input("prefix: string")
    .Input("keys: string")
    .Input("tables: T * resource")
    .Attr("T: int >= 1")
    .SetShapeFn(NoOutputs);

class SaveKernel : public BundleKernel {
  using BundleKernel::BundleKernel;

  void Run(tf::OpKernelContext* context, Workers) override {
    tf::BundleWriter writer(context->env(), Prefix(context));
    Check(writer.status());
    ForEachTable(context, [&](const Table& table, const tf::tstring& key) {
      Cursor cursor = {};
      for (int64_t number = 0; !cursor.finished; ++number) {
        const std::string frame =
            ReadFrame(table, Table::Detail::kEverything, kCheckpointFrameBytes, Crc32c, &cursor);
        tf::Tensor bytes;
        Check(context->allocate_temp(tf::DT_UINT8, {static_cast<int64_t>(frame.size())}, &bytes));
        std::memcpy(bytes.data(), frame.data(), frame.size());
        Check(writer.Add(FrameKey(key, number), bytes));
      }
    });
    Check(writer.Finish());
  }
};
EV_REGISTER_KERNEL("EmbedVarSave", SaveKernel);

REGISTER_OP("EmbedVarRestore")
    .Input("prefix: string")
    .Input("keys: string")
    .Input("tables: T * resource")
    .Attr("T: int >= 1")
    .SetShapeFn(NoOutputs);

class RestoreKernel : public BundleKernel {
  using BundleKernel::BundleKernel;

  void Run(tf::OpKernelContext* context, Workers) override {
    tf::BundleReader reader(context->env(), Prefix(context));
    Check(reader.status());
    ForEachTable(context, [&](Table& table, const tf::tstring& key) {
      Restorer restorer(&table);
      for (int64_t number = 0; reader.Contains(FrameKey(key, number)); ++number) {
        tf::DataType type;
        tf::TensorShape shape;
        Check(reader.LookupDtypeAndShape(FrameKey(key, number), &type, &shape));
        if (type != tf::DT_UINT8) Fail(Fault::kDamaged, "a frame is not made of bytes.");
        tf::Tensor bytes;
        Check(context->allocate_temp(type, shape, &bytes));
        const absl::Status status = reader.Lookup(FrameKey(key, number), &bytes);
        if (absl::IsOutOfRange(status) || absl::IsDataLoss(status)) {
          Fail(Fault::kDamaged, "the file is cut or damaged. ", status.message());
        }
        Check(status);
        restorer.Take(Frame({Data<char>(bytes), bytes.TotalBytes()}, Crc32c));
      }
      restorer.Finish();
    });
  }
};
EV_REGISTER_KERNEL("EmbedVarRestore", RestoreKernel);

}  // namespace
}  // namespace embedvar
