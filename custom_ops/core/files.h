// The files that tables keep on a local disk while they live.
//
// A process has one folder of its own inside each folder that the user names, and holds a lock on
// it. A folder whose lock is free was left by a dead process, and the next to come deletes it. Only
// names that this code gives are ever deleted.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <string>

namespace embedvar {

// Throws an error that names the path and the system's reason.
[[noreturn]] void FailOnPath(const char* action, const std::string& path, int error);

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor();

  operator int() const { return number_; }

 private:
  const int number_;
};

class Folder {
 public:
  // Returns this process's folder inside `parent`, making both if need be.
  static std::shared_ptr<Folder> Open(const std::string& parent);
  explicit Folder(std::string path);
  ~Folder();

  enum class Kind { kSegment, kMapping, kDatabase };
  std::string NewPath(Kind kind);
  const std::string& path() const { return path_; }
  // False in the child of a fork, which must leave its parent's files alone.
  bool owned() const;

 private:
  const std::string path_;
  const pid_t owner_;
  const Descriptor lock_;
  std::atomic<uint64_t> serial_ = 0;
};

// A new file that is deleted with this object. It holds no descriptor: the process keeps a bounded
// number of them for all files.
class File {
 public:
  File(std::shared_ptr<Folder> folder, Folder::Kind kind);
  File(const File&) = delete;
  ~File();

  const std::string& path() const { return path_; }
  std::shared_ptr<Descriptor> Open() const;

  void Write(size_t offset, const char* data, size_t size) const;
  void Read(const Descriptor& descriptor, size_t offset, char* data, size_t size) const;

 private:
  std::shared_ptr<Descriptor> Open(int flags) const;

  const std::shared_ptr<Folder> folder_;
  const std::string path_;
  mutable std::weak_ptr<Descriptor> descriptor_;
};

}  // namespace embedvar
