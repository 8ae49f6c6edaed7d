#include "ops/bundle.h"

#include <unistd.h>

#include "absl/crc/crc32c.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/record.h"
#include "tensorflow/core/lib/hash/crc32c.h"
#include "tensorflow/core/lib/io/table_builder.h"
#include "tensorflow/core/platform/path.h"
#include "tensorflow/core/util/tensor_bundle/naming.h"

namespace embedvar {
namespace {

// Calls visit(path) for the files whose paths start so. A glob would misread some folders' names.
template <class Visit>
void ForFilesAt(tf::Env* env, const std::string& start, const Visit& visit) {
  const std::string folder(tf::io::Dirname(start));
  std::vector<std::string> names;
  env->GetChildren(folder.empty() ? "." : folder, &names).IgnoreError();
  for (const std::string& name : names) {
    if (absl::StartsWith(name, tf::io::Basename(start))) visit(tf::io::JoinPath(folder, name));
  }
}

}  // namespace

std::string FrameKey(const std::string& table_key, size_t number) {
  return absl::StrCat(table_key, "/.FRAMES/", number);
}

std::string SegmentKey(const std::string& table_key, size_t number) {
  return absl::StrCat(table_key, "/.SEGMENTS/", number);
}

Extent::Extent(tf::Env* env, std::string path, uint64_t offset, uint64_t size,
               std::optional<uint32_t> checksum)
    : path_(std::move(path)), offset_(offset), size_(size), checksum_(checksum) {
  AboutFile(path_, [&] {
    uint64_t length = 0;
    Check(env->GetFileSize(path_, &length));
    if (offset > length || size > length - offset) Fail(Fault::kDamaged, "the file was cut short.");
    Check(env->NewRandomAccessFile(path_, &file_));
  });
}

uint32_t Extent::ForPieces(size_t unit, const std::function<void(std::string_view)>& use) const {
  const uint64_t step = std::min<uint64_t>(std::max(kFrameBytes / unit * unit, unit), size_);
  const Scratch<char> buffer(step);
  absl::crc32c_t crc{0};
  for (uint64_t start = 0;;) {
    const size_t size = std::min(step, size_ - start);
    absl::string_view got;
    Check(file_->Read(offset_ + start, got, absl::MakeSpan(buffer.data(), size)));
    if (got.data() != buffer.data()) got.copy(buffer.data(), size);  // for its alignment
    crc = absl::ConcatCrc32c(crc, absl::crc32c_t{Crc32c(buffer.data(), size)}, size);
    const uint32_t checksum = tf::crc32c::Mask(static_cast<uint32_t>(crc));
    const bool is_last = (start += size) == size_;
    if (is_last && checksum != checksum_.value_or(checksum)) {
      Fail(Fault::kDamaged, "the file is damaged or from another save: a checksum does not match.");
    }
    use({buffer.data(), size});
    if (is_last) return checksum;
  }
}

SavedBundle::SavedBundle(tf::Env* env, std::string prefix)
    : env_(env), prefix_(std::move(prefix)), reader_(env, prefix_) {
  AboutFile(tf::MetaFilename(prefix_), [&] {
    Check(reader_.status());
    reader_.Seek(tf::kHeaderEntryKey);
    tf::BundleHeaderProto header;
    if (reader_.Valid() && header.ParseFromString(std::string(reader_.value()))) {
      shards_ = header.num_shards();
    }
  });
}

std::optional<Extent> SavedBundle::Find(const std::string& key) {
  if (!reader_.Contains(key)) return {};
  tf::BundleEntryProto entry;
  if (!entry.ParseFromString(std::string(reader_.value())) || entry.dtype() != tf::DT_UINT8 ||
      entry.shard_id() < 0 || entry.shard_id() >= shards_) {
    Fail(Fault::kDamaged, "'", tf::MetaFilename(prefix_), "' is damaged at '", key, "'.");
  }
  return Extent(env_, tf::DataFilename(prefix_, entry.shard_id(), shards_), entry.offset(),
                entry.size(), entry.crc32c());
}

NewBundle::NewBundle(tf::Env* env, std::string prefix, bool may_link)
    : env_(env),
      prefix_(std::move(prefix)),
      frames_prefix_(prefix_ + (may_link ? ".frames" : "")),
      may_link_(may_link) {
  DeleteFiles();  // of a save that was killed
  AboutFile(prefix_, [&] { Check(writer_.emplace(env, frames_prefix_).status()); });
}

NewBundle::~NewBundle() {
  writer_.reset();
  if (!finished_) DeleteFiles();
}

void NewBundle::DeleteFiles() const {
  ForFilesAt(env_, prefix_ + ".",
             [&](const std::string& path) { env_->DeleteFile(path).IgnoreError(); });
}

void NewBundle::Add(const std::string& key, const std::string& bytes) {
  const tf::Tensor tensor(tf::DT_UINT8, {static_cast<int64_t>(bytes.size())});
  if (!tensor.IsInitialized()) throw std::bad_alloc();
  std::copy(bytes.begin(), bytes.end(), static_cast<char*>(tensor.data()));
  AboutFile(prefix_, [&] { Check(writer_->Add(key, tensor)); });
}

std::optional<uint32_t> NewBundle::Link(const std::string& table_key,
                                        const SealedSegment& segment) {
  if (const auto known = numbers_.find(segment.path); known != numbers_.end()) return known->second;
  if (!may_link_) return {};
  const std::string prefix = absl::StrCat(prefix_, ".segment", linked_.size());
  may_link_ = link(segment.path.c_str(), tf::DataFilename(prefix, 0, 1).c_str()) == 0;
  if (!may_link_) return {};
  const uint32_t number = numbers_[segment.path] = counts_[table_key]++;
  linked_.push_back(
      {SegmentKey(table_key, number), segment.path, prefix, segment.count, segment.record_size});
  return number;
}

// Reads the segment through, so that a save fails rather than keep a damaged one.
void NewBundle::WriteIndexOf(const Linked& linked) const {
  const uint64_t size = linked.count * linked.record_size;
  const uint32_t checksum = AboutFile(linked.source, [&] {
    const Extent extent(env_, tf::DataFilename(linked.prefix, 0, 1), 0, size, {});
    return extent.ForPieces(linked.record_size, [&](std::string_view piece) {
      for (; !piece.empty(); piece.remove_prefix(linked.record_size)) {
        if (record::IsSound(piece.substr(0, linked.record_size), MaskedCrc32c)) continue;
        Fail(Fault::kDamaged, "a row does not match its checksum. Restore a checkpoint.");
      }
    });
  });

  tf::BundleHeaderProto header;
  header.set_num_shards(1);
  header.mutable_version()->set_producer(tf::kTensorBundleVersion);
  tf::BundleEntryProto entry;
  entry.set_dtype(tf::DT_UINT8);
  ShapeOf({static_cast<int64_t>(size)}).AsProto(entry.mutable_shape());
  entry.set_size(size);
  entry.set_crc32c(checksum);
  std::unique_ptr<tf::WritableFile> file;
  Check(env_->NewWritableFile(tf::MetaFilename(linked.prefix), &file));
  tf::table::Options options;
  options.compression = tf::table::kNoCompression;
  tf::table::TableBuilder builder(options, file.get());
  builder.Add(tf::kHeaderEntryKey, header.SerializeAsString());
  builder.Add(linked.key, entry.SerializeAsString());
  Check(builder.Finish());
  Check(file->Close());
}

void NewBundle::Finish() {
  AboutFile(prefix_, [&] {
    Check(writer_->Finish());
    std::vector<tf::tstring> parts = {frames_prefix_};
    for (const Linked& linked : linked_) {
      WriteIndexOf(linked);
      parts.push_back(linked.prefix);
    }
    if (frames_prefix_ != prefix_) Check(tf::MergeBundles(env_, parts, prefix_));
  });
  finished_ = true;
}

void DeleteStrayShards(tf::Env* env, const std::string& prefix) try {
  if (!env->FileExists(tf::MetaFilename(prefix)).ok()) return;
  const int shards = SavedBundle(env, prefix).shards();
  const std::string sample = tf::DataFilename(prefix, 0, std::max(shards, 1));
  const std::string_view ending = std::string_view(sample).substr(sample.rfind("-of-"));
  ForFilesAt(env, prefix + ".data-", [&](const std::string& path) {
    const bool is_shard = tf::io::Basename(path).size() == tf::io::Basename(sample).size();
    if (is_shard && !absl::EndsWith(path, ending)) env->DeleteFile(path).IgnoreError();
  });
} catch (const absl::Status&) {  // the index is damaged, and about to be replaced
}

}  // namespace embedvar
