#include "core/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <map>
#include <mutex>
#include <vector>

#include "core/error.h"
#include "core/hash.h"

namespace embedvar {
namespace {

namespace fs = std::filesystem;

constexpr char kFolderPrefix[] = "tf_embedvar-";
constexpr char kLockName[] = "tf_embedvar.lock";
constexpr const char* kExtensions[] = {".segment", ".mapping", ".rocksdb"};
constexpr size_t kMostOpenFiles = 256;

bool IsNumber(const std::string& text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string::npos;
}

std::vector<fs::path> List(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code failed;
  for (fs::directory_iterator it(folder, failed), end; !failed && it != end; it.increment(failed)) {
    if (!it->is_symlink(failed)) paths.push_back(it->path());
  }
  return paths;
}

// What cannot be deleted now is left for a later process.
void DeleteFolder(const fs::path& folder) noexcept try {
  for (const fs::path& path : List(folder)) {
    const bool ours = std::count(std::begin(kExtensions), std::end(kExtensions), path.extension());
    if (ours && IsNumber(path.stem())) fs::remove_all(path);
  }
  fs::remove(folder / kLockName);
  fs::remove(folder);
} catch (const std::exception&) {
}

// An owner writes to its lock file only once it holds the lock.
void ReclaimAbandoned(const fs::path& parent) {
  for (const fs::path& folder : List(parent)) {
    const std::string name = folder.filename();
    if (name.rfind(kFolderPrefix, 0) != 0 || !IsNumber(name.substr(sizeof(kFolderPrefix) - 1))) {
      continue;
    }
    const Descriptor lock(open((folder / kLockName).c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW));
    struct stat status;
    if (fstat(lock, &status) == 0 && status.st_size > 0 && flock(lock, LOCK_EX | LOCK_NB) == 0) {
      DeleteFolder(folder);
    }
  }
}

int MakeLockFile(const std::string& folder) {
  if (mkdir(folder.c_str(), 0700) != 0) FailOnPath("make", folder, errno);
  return open((folder + "/" + kLockName).c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
}

// Never destroyed, since tables may outlive static objects.
struct Registry {
  std::mutex folders_mutex, descriptors_mutex;
  std::map<std::string, std::weak_ptr<Folder>> folders;
  std::deque<std::shared_ptr<Descriptor>> descriptors;  // the oldest first
};

Registry& TheRegistry() {
  static Registry* const registry = [] {
    std::atexit([] {
      const std::lock_guard lock(TheRegistry().folders_mutex);
      for (const auto& [parent, weak] : TheRegistry().folders) {
        if (const auto folder = weak.lock(); folder && folder->owned())
          DeleteFolder(folder->path());
      }
    });
    return new Registry;
  }();
  return *registry;
}

size_t OpenFileLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<size_t>(limit.rlim_cur / 4, 1, kMostOpenFiles);
}

}  // namespace

void FailOnPath(const char* action, const std::string& path, int error) {
  const bool full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  Fail(full ? Fault::kExhausted : Fault::kWrongState, "cannot ", action, " '", path,
       "': ", std::generic_category().message(error),
       full ? ". No row is lost: make room and go on." : ".");
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

std::shared_ptr<Folder> Folder::Open(const std::string& parent) {
  std::error_code failed;
  fs::create_directories(parent, failed);
  const std::string real = failed ? fs::path() : fs::canonical(parent, failed);
  if (failed) FailOnPath("use the folder", parent, failed.value());

  const std::lock_guard lock(TheRegistry().folders_mutex);
  ReclaimAbandoned(real);
  std::weak_ptr<Folder>& known = TheRegistry().folders[real];
  std::shared_ptr<Folder> folder = known.lock();
  if (!folder || !folder->owned() || !fs::exists(folder->path(), failed)) {
    known = folder =
        std::make_shared<Folder>(real + "/" + kFolderPrefix + std::to_string(RandomBits()));
  }
  return folder;
}

Folder::Folder(std::string path)
    : path_(std::move(path)), owner_(getpid()), lock_(MakeLockFile(path_)) {
  if (lock_ < 0 || flock(lock_, LOCK_EX) != 0 || ftruncate(lock_, 1) != 0) {
    const int error = errno;
    DeleteFolder(path_);
    FailOnPath("lock", path_, error);
  }
}

Folder::~Folder() {
  if (owned()) DeleteFolder(path_);
}

bool Folder::owned() const { return owner_ == getpid(); }

std::string Folder::NewPath(Kind kind) {
  return path_ + "/" + std::to_string(++serial_) + kExtensions[static_cast<int>(kind)];
}

File::File(std::shared_ptr<Folder> folder, Folder::Kind kind)
    : folder_(std::move(folder)), path_(folder_->NewPath(kind)) {
  Open(O_CREAT | O_EXCL);
}

File::~File() {
  if (folder_->owned()) unlink(path_.c_str());
  const std::lock_guard lock(TheRegistry().descriptors_mutex);
  auto& open = TheRegistry().descriptors;
  open.erase(std::remove(open.begin(), open.end(), descriptor_.lock()), open.end());
}

std::shared_ptr<Descriptor> File::Open() const { return Open(0); }

std::shared_ptr<Descriptor> File::Open(int flags) const {
  const std::lock_guard lock(TheRegistry().descriptors_mutex);
  if (auto descriptor = descriptor_.lock()) return descriptor;
  auto& descriptors = TheRegistry().descriptors;
  for (const size_t limit = OpenFileLimit(); descriptors.size() >= limit;) descriptors.pop_front();
  const int number = open(path_.c_str(), O_RDWR | O_CLOEXEC | O_NOATIME | flags, 0666);
  if (number < 0) FailOnPath("open", path_, errno);
  descriptor_ = descriptors.emplace_back(std::make_shared<Descriptor>(number));
  posix_fadvise(number, 0, 0, POSIX_FADV_RANDOM);
  return descriptors.back();
}

void File::Write(size_t offset, const char* data, size_t size) const {
  const auto descriptor = Open();
  for (size_t done = 0; done < size;) {
    const ssize_t written = pwrite(*descriptor, data + done, size - done, offset + done);
    if (written < 0 && errno != EINTR) FailOnPath("write", path_, errno);
    done += std::max<ssize_t>(written, 0);
  }
}

void File::Read(const Descriptor& descriptor, size_t offset, char* data, size_t size) const {
  for (size_t done = 0; done < size;) {
    const ssize_t got = pread(descriptor, data + done, size - done, offset + done);
    if (got == 0) Fail(Fault::kDamaged, "'", path_, "' was cut short. Restore a checkpoint.");
    if (got < 0 && errno != EINTR) FailOnPath("read", path_, errno);
    done += std::max<ssize_t>(got, 0);
  }
}

}  // namespace embedvar
