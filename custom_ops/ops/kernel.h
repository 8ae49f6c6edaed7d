// What all kernels share: the table resource, and the bridge from exceptions to a status.
#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/exchange.h"
#include "core/restorer.h"
#include "core/table.h"
#include "core/workers.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"

namespace embedvar {

namespace tf = ::tensorflow;

class TableResource : public tf::ResourceBase {
 public:
  TableResource(std::string name, Origin origin, Options options)
      : table(std::move(name), std::move(origin), std::move(options)) {}
  std::string DebugString() const override { return "tf_embedvar table " + table.name(); }

  Table table;
  // A restore may come in several op calls.
  std::mutex restorer_mutex;
  Restorer restorer{&table};

  // For serving: the last saved streams that it has taken in, and the table that it covers.
  std::set<uint64_t> streams;
  tf::core::RefCountPtr<TableResource> base;
};

// Keeps a table alive while a kernel uses it. It never creates one.
using TablePtr = tf::core::RefCountPtr<TableResource>;
const tf::ResourceHandle& HandleIn(const tf::Tensor& handle);
TablePtr FindTable(tf::OpKernelContext* context, const tf::Tensor& handle);
std::vector<TablePtr> FindTables(tf::OpKernelContext* context, const tf::OpInputList& handles);

// Throws a status that is not OK, for Kernel to report.
void Check(const absl::Status& status);

template <class... Parts>
void Require(bool condition, const Parts&... message) {
  if (!condition) Fail(Fault::kBadInput, message...);
}

template <class T>
T Attr(tf::OpKernelConstruction* context, const char* name) {
  T value{};
  context->SetStatus(context->GetAttr(name, &value));
  return value;
}

template <class T>
const T* Data(const tf::Tensor& tensor) {
  return static_cast<const T*>(tensor.data());
}

template <class T>
T* Data(tf::Tensor* tensor) {
  return static_cast<T*>(tensor->data());
}

template <class T>
Span<const T> SpanOf(const tf::Tensor& tensor) {
  return {Data<T>(tensor), static_cast<size_t>(tensor.NumElements())};
}

template <class T>
const T& Scalar(const tf::Tensor& tensor, const char* name) {
  Require(tensor.NumElements() == 1, "`", name, "` must be a scalar.");
  return *Data<T>(tensor);
}

inline RowType RowTypeOf(tf::OpKernelConstruction* context) {
  const int number = Attr<int>(context, "row_type");
  if (number >= 0 && number <= static_cast<int>(RowType::kInt8))
    return static_cast<RowType>(number);
  context->SetStatus(absl::InvalidArgumentError("There is no such `row_type`."));
  return {};
}

tf::TensorShape ShapeOf(const std::vector<int64_t>& sizes);
tf::OpInputList Inputs(tf::OpKernelContext* context, const char* name);
tf::Tensor* Output(tf::OpKernelContext* context, int index, const tf::TensorShape& shape);

// From the op's last input.
Owners OwnersIn(tf::OpKernelContext* context, size_t servers);
// Allocates the op's first outputs, one for each server.
Allocate WordOutputs(tf::OpKernelContext* context);

constexpr size_t kFrameBytes = 4 << 20;
uint32_t Crc32c(const char* data, size_t size);
// What frames and records end in. The CRC of data that ends in its own plain CRC is a constant, so
// without the mask a checkpoint's checksums could not tell one frame from another.
uint32_t MaskedCrc32c(const char* data, size_t size);

// A kernel whose body may throw, and has the device's threads at hand.
class Kernel : public tf::OpKernel {
 public:
  using tf::OpKernel::OpKernel;
  void Compute(tf::OpKernelContext* context) final;

 protected:
  virtual void Run(tf::OpKernelContext* context, Workers workers) = 0;
};

// A kernel whose first input is the one table that it works on.
class TableKernel : public Kernel {
 public:
  using Kernel::Kernel;

 protected:
  virtual void Use(tf::OpKernelContext* context, TableResource& resource) = 0;

 private:
  void Run(tf::OpKernelContext* context, Workers) final;
};

}  // namespace embedvar

#define EV_REGISTER_KERNEL(name, Class) \
  REGISTER_KERNEL_BUILDER(Name(name).Device(::tensorflow::DEVICE_CPU), Class)
