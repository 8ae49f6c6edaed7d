// Cold rows in an embedded RocksDB.
//
// The library is loaded on first use, through its C interface, which does not change between
// releases. So one build runs with or without it.

#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <mutex>
#include <set>

#include "core/cold_store.h"
#include "core/error.h"

namespace embedvar {
namespace {

// Small buffers, since the table has its own cache. Floats do not compress.
constexpr char kSettings[] =
    "create_if_missing=true;write_buffer_size=4194304;max_open_files=32;compression=kNoCompression;"
    "level_compaction_dynamic_level_bytes=true;max_bytes_for_level_base=16777216;"
    "target_file_size_base=16777216;level0_file_num_compaction_trigger=2;keep_log_file_num=1;"
    "info_log_level=ERROR_LEVEL;allow_fallocate=false;avoid_flush_during_shutdown=true";

void* Symbol(const char* name) {
  static void* library = nullptr;  // Rocks() lets one thread in at a time
  if (!library) library = dlopen("librocksdb.so", RTLD_NOW | RTLD_LOCAL);
  void* symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol) {
    Fail(Fault::kWrongState,
         "`cold='rocksdb'` needs RocksDB. Install it, on Debian or Ubuntu with ",
         "`apt install librocksdb-dev`, or use `cold='segments'`. The loader said: ", dlerror());
  }
  return symbol;
}

#define EV_ROCKS(Result, name, ...)                              \
  Result (*name)(__VA_ARGS__) =                                  \
      reinterpret_cast<Result (*)(__VA_ARGS__)>(Symbol("rocksdb" \
                                                       "_" #name))

struct Library {
  EV_ROCKS(void*, options_create, void);
  EV_ROCKS(void*, readoptions_create, void);
  EV_ROCKS(void*, writeoptions_create, void);
  EV_ROCKS(void, get_options_from_string, const void*, const char*, void*, char**);
  EV_ROCKS(void*, open, const void*, const char*, char**);
  EV_ROCKS(void*, open_for_read_only, const void*, const char*, unsigned char, char**);
  EV_ROCKS(void, close, void*);
  EV_ROCKS(void, cancel_all_background_work, void*, unsigned char);
  EV_ROCKS(int, property_int, void*, const char*, uint64_t*);
  EV_ROCKS(char*, get, void*, const void*, const char*, size_t, size_t*, char**);
  EV_ROCKS(void, write, void*, const void*, void*, char**);
  EV_ROCKS(void*, writebatch_create, void);
  EV_ROCKS(void, writebatch_destroy, void*);
  EV_ROCKS(void, writebatch_put, void*, const char*, size_t, const char*, size_t);
  EV_ROCKS(void, writebatch_delete, void*, const char*, size_t);
  EV_ROCKS(void, free, void*);

  void *options = options_create(), *reading = readoptions_create(),
       *writing = writeoptions_create();
  std::mutex mutex;
  std::set<void*> databases;
};

Library& Rocks() {
  static Library* const library = new Library;
  return *library;
}

// The background threads of a database that is still open must stop before the library's static
// objects go, some of which are made by the first opening.
void StopAtExit() {
  static const int registered = std::atexit([] {
    const std::lock_guard lock(Rocks().mutex);
    for (void* database : Rocks().databases) Rocks().cancel_all_background_work(database, true);
  });
  static_cast<void>(registered);
}

using Owned = std::unique_ptr<void, void (*)(void*)>;

const char* BytesOf(const int64_t& key) { return reinterpret_cast<const char*>(&key); }

// A value is a record and then its layout. Places only tell one write of a key from the next.
class RocksStore : public ColdStore {
 public:
  explicit RocksStore(std::shared_ptr<Folder> folder)
      : folder_(std::move(folder)), path_(folder_->NewPath(Folder::Kind::kDatabase)) {
    static std::once_flag configured;
    std::call_once(configured, [&] {
      char* error = nullptr;
      rocks_.get_options_from_string(rocks_.options, kSettings, rocks_.options, &error);
      Check("configure", error);
    });
    Reopen();
    StopAtExit();
  }

  ~RocksStore() override {
    if (!folder_->owned()) return;
    Close();
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  size_t bytes() const override {
    uint64_t files = 0, log = 0;
    if (!database_) return 0;
    rocks_.property_int(database_, "rocksdb.total-sst-files-size", &files);
    rocks_.property_int(database_, "rocksdb.cur-size-all-mem-tables", &log);
    return files + log;
  }

  std::pair<Place, size_t> Append(const Records& records) override {
    Write(records);
    if (records.count >= kPlaceLimit - next_) next_ = 1;
    next_ += records.count;
    return {next_ - records.count, records.count};
  }

  void Read(const std::vector<Address>& addresses, const Visit& visit) const override {
    if (!database_) {
      const std::lock_guard lock(reopening_);
      if (!database_) OpenToRead();
    }
    for (size_t i = 0; i < addresses.size(); ++i) {
      char* error = nullptr;
      size_t size = 0;
      uint32_t layout;
      char* value =
          rocks_.get(database_, rocks_.reading, BytesOf(addresses[i].key), 8, &size, &error);
      const Owned owner(value, rocks_.free);
      Check("read", error);
      if (!value || size < sizeof(layout)) FailDamaged(path_);
      size -= sizeof(layout);
      std::memcpy(&layout, value + size, sizeof(layout));
      if (!visit(i, layout, {value, size})) FailDamaged(path_);
    }
  }

  void Release(Address address) noexcept override try {
    released_.push_back(address.key);
  } catch (const std::bad_alloc&) {  // the record stays on disk, where nothing looks for it
  }

  // RocksDB compacts by itself, once it has heard of the releases.
  size_t Compact(size_t, const Move&) override {
    if (released_.size() > 1 << 14) Write({});
    return 0;
  }

 private:
  void Check(const char* action, char* error) const {
    if (!error) return;
    const Owned owner(error, rocks_.free);
    const auto says = [&](const char* words) { return std::strstr(error, words) != nullptr; };
    const bool full = says("No space") || says("too large") || says("quota");
    Fail(says("Corruption") ? Fault::kDamaged
         : full             ? Fault::kExhausted
                            : Fault::kWrongState,
         "cannot ", action, " '", path_, "': ", error);
  }

  void Write(const Records& records) {
    if (!writable_) Reopen();
    const Owned batch(rocks_.writebatch_create(), rocks_.writebatch_destroy);
    for (const int64_t& key : released_) rocks_.writebatch_delete(batch.get(), BytesOf(key), 8);
    std::string value;
    for (size_t i = 0; i < records.count; ++i) {
      value.assign(records.data + i * records.size, records.size);
      value.append(reinterpret_cast<const char*>(&records.layout), sizeof(records.layout));
      rocks_.writebatch_put(batch.get(), value.data(), 8, value.data(), value.size());
    }
    char* error = nullptr;
    rocks_.write(database_, rocks_.writing, batch.get(), &error);
    writable_ = !error;
    Check("write", error);
    released_ = {};
  }

  // After a failed write a database takes no more until it is opened again, which replays its log.
  void Reopen() {
    Close();
    char* error = nullptr;
    database_ = rocks_.open(rocks_.options, path_.c_str(), &error);
    Check("open", error);
    writable_ = true;
    const std::lock_guard lock(rocks_.mutex);
    rocks_.databases.insert(database_);
  }

  // For as long as the disk has no room for the other way.
  void OpenToRead() const {
    char* error = nullptr;
    database_ = rocks_.open_for_read_only(rocks_.options, path_.c_str(), false, &error);
    Check("open", error);
  }

  void Close() {
    if (!database_) return;
    const std::lock_guard lock(rocks_.mutex);
    rocks_.databases.erase(database_);
    rocks_.close(database_.exchange(nullptr));
  }

  Library& rocks_ = Rocks();
  const std::shared_ptr<Folder> folder_;
  const std::string path_;
  mutable std::atomic<void*> database_ = nullptr;  // null while it cannot be opened
  mutable std::mutex reopening_;
  bool writable_ = false;
  Place next_ = 1;
  std::vector<int64_t> released_;  // deleted with the next write
};

}  // namespace

std::unique_ptr<ColdStore> MakeRocksStore(std::shared_ptr<Folder> folder) {
  return std::make_unique<RocksStore>(std::move(folder));
}

}  // namespace embedvar
