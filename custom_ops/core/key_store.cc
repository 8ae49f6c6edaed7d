#include "core/key_store.h"

#include "core/simd.h"
#include "core/tier.h"

namespace embedvar {
namespace {

constexpr size_t kMostHot = kColdBase - 2, kMostOthers = kWaitingBase - kColdBase - 2;

}  // namespace

KeyStore::KeyStore(RowCodec codec, const Options& options, const std::vector<Slot>& slots)
    : codec(codec),
      options(options),
      hot({0, kMostHot, codec.bytes(), TotalWidth(slots),
           options.storage.ssd_path.empty() ? 0 : sizeof(Tier::HotNote)},
          options.storage.mmap_path.empty() ? nullptr : Folder::Open(options.storage.mmap_path)),
      cold({kColdBase, kMostOthers, 0, 0, sizeof(Tier::ColdNote)}),
      waiting({kWaitingBase, kMostOthers}) {
  if (options.admission.bloom_blocks > 0) bloom.emplace(options.admission);
  if (!options.storage.ssd_path.empty()) tier = std::make_unique<Tier>(this, slots);
  const std::string& path = tier ? options.storage.ssd_path : options.storage.mmap_path;
  if (!path.empty()) folder_ = Folder::Open(path);
}

KeyStore::~KeyStore() = default;

size_t KeyStore::bytes() const {
  return index.bytes() + followers.bytes() + hot.bytes() + cold.bytes() + waiting.bytes() +
         (bloom ? bloom->bytes() : 0);
}

void KeyStore::Release(int64_t key, Ref ref) noexcept {
  if (tier && HasRow(ref)) tier->Forget(key, ref);
  StoreOf(ref).Remove(ref);
}

Ref KeyStore::Move(int64_t key, Ref from, RowStore* store) noexcept {
  const Ref ref = store->Add();
  if (tier && store == &hot) tier->Welcome(key, ref);
  if (from == kAbsent) {
    store->usage(ref) = {0, kNeverTrained};
    index.Insert(key, ref);
  } else {
    store->usage(ref) = usage(from);
    index.Replace(key, ref);
    Release(key, from);
  }
  return ref;
}

void KeyStore::Erase(const int64_t* keys, size_t count) noexcept {
  index.ForKeys(
      count, [&](size_t i) { return keys[i]; },
      [&](size_t i) {
        const Ref ref = index.Erase(keys[i]);
        if (ref == kAbsent) return;
        Release(keys[i], ref);
        Note(keys[i]);
      });
}

void KeyStore::Shrink() noexcept try {
  for (RowStore* store : {&hot, &cold, &waiting}) {
    // Scanning the index is worth it only for a fair share of the keys.
    if (!store->sparse() || store->end() - store->begin() < index.size() / 16) continue;
    index.ForEachIf([&](Ref ref) { return store->IsStray(ref); },
                    [&](int64_t, Ref& ref) { ref = store->Relocate(ref); });
    store->Truncate();
  }
  index.Shrink();
} catch (const std::bad_alloc&) {  // the next removal tries again
}

bool KeyStore::IsWeak(Ref row, float* scratch) const {
  codec.Decode(hot.values(row), scratch);
  return 0.5f * Columns{codec.width()}.Dot(scratch, scratch) < options.eviction.l2_threshold;
}

}  // namespace embedvar
