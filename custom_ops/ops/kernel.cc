#include "ops/kernel.h"

#include "tensorflow/core/lib/hash/crc32c.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/threadpool.h"

namespace embedvar {
namespace {

class DevicePool : public Workers::Pool {
 public:
  explicit DevicePool(tf::thread::ThreadPool* pool) : pool_(pool) {}
  void Schedule(std::function<void()> work) override { pool_->Schedule(std::move(work)); }

 private:
  tf::thread::ThreadPool* pool_;
};

absl::StatusCode CodeOf(Fault fault) {
  switch (fault) {
    case Fault::kBadInput:
      return absl::StatusCode::kInvalidArgument;
    case Fault::kWrongState:
      return absl::StatusCode::kFailedPrecondition;
    case Fault::kDamaged:
      return absl::StatusCode::kDataLoss;
    case Fault::kExhausted:
      return absl::StatusCode::kResourceExhausted;
    case Fault::kInterrupted:
      return absl::StatusCode::kAborted;
  }
  return absl::StatusCode::kInternal;
}

}  // namespace

void Check(const absl::Status& status) {
  if (!status.ok()) throw status;
}

const tf::ResourceHandle& HandleIn(const tf::Tensor& handle) {
  return Scalar<tf::ResourceHandle>(handle, "table");
}

TablePtr FindTable(tf::OpKernelContext* context, const tf::Tensor& handle) {
  TablePtr table;
  const absl::Status status = tf::LookupResource(context, HandleIn(handle), &table);
  if (absl::IsNotFound(status)) {
    Fail(Fault::kWrongState,
         "A table is gone: it was closed, its layer was deleted, its server was ",
         "restarted, or the cluster was scaled. Keep the layer alive for as long as it is used, ",
         "and make a new `tf.function` after scaling.");
  }
  Check(status);
  return table;
}

std::vector<TablePtr> FindTables(tf::OpKernelContext* context, const tf::OpInputList& handles) {
  std::vector<TablePtr> tables;
  tables.reserve(handles.size());
  for (int i = 0; i < handles.size(); ++i) tables.push_back(FindTable(context, handles[i]));
  return tables;
}

tf::TensorShape ShapeOf(const std::vector<int64_t>& sizes) {
  tf::TensorShape shape;
  Check(tf::TensorShape::BuildTensorShape(sizes, &shape));
  return shape;
}

tf::OpInputList Inputs(tf::OpKernelContext* context, const char* name) {
  tf::OpInputList list;
  Check(context->input_list(name, &list));
  return list;
}

tf::Tensor* Output(tf::OpKernelContext* context, int index, const tf::TensorShape& shape) {
  tf::Tensor* tensor;
  Check(context->allocate_output(index, shape, &tensor));
  return tensor;
}

Owners OwnersIn(tf::OpKernelContext* context, size_t servers) {
  const auto [by_bucket, size] = SpanOf<int32_t>(context->input(context->num_inputs() - 1));
  return {by_bucket, size, servers};
}

Allocate WordOutputs(tf::OpKernelContext* context) {
  return [context](int server, int64_t words) {
    return Data<int64_t>(Output(context, server, {words}));
  };
}

uint32_t Crc32c(const char* data, size_t size) {
  static const Checksum fastest =
      FastestChecksum([](const char* data, size_t size) { return tf::crc32c::Value(data, size); });
  return fastest(data, size);
}

uint32_t MaskedCrc32c(const char* data, size_t size) {
  return tf::crc32c::Mask(Crc32c(data, size));
}

void Kernel::Compute(tf::OpKernelContext* context) {
  // Pool threads flush denormals. The caller must too, or results would depend on the thread.
  const tf::port::ScopedFlushDenormal flush;
  const auto* threads = context->device()->tensorflow_cpu_worker_threads();
  DevicePool pool(threads->workers);
  try {
    Run(context, Workers(&pool, threads->num_threads));
  } catch (const Error& error) {
    context->SetStatus(absl::Status(CodeOf(error.fault()), error.what()));
  } catch (const absl::Status& status) {
    context->SetStatus(status);
  } catch (const std::bad_alloc&) {
    context->SetStatus(absl::ResourceExhaustedError("Out of memory. Try a smaller batch."));
  } catch (const std::exception& error) {
    context->SetStatus(absl::InternalError(error.what()));
  }
}

void TableKernel::Run(tf::OpKernelContext* context, Workers) {
  const TablePtr resource = FindTable(context, context->input(0));
  About(resource->table.name(), [&] { Use(context, *resource); });
}

}  // namespace embedvar
