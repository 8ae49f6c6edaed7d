// The sweeps. Each covers every tier, returns how many rows it evicted, and evicts none if it
// throws.
//
// `clock` is the number of steps made. A sweep marks references in one pass over the usage arrays,
// and finds their keys in one pass over the index.
#pragma once

#include <cstdint>

#include "core/key_store.h"
#include "core/workers.h"

namespace embedvar {

// Keys older than `steps_to_live`, waiting ones too. One that was never trained starts ageing now.
size_t EvictStale(KeyStore* keys, int64_t clock, Workers workers);
// Rows under `l2_threshold`.
size_t EvictWeak(KeyStore* keys, Workers workers);
// The rows beyond `max_rows` and the waiting keys beyond four times that, and then 3% more.
size_t EvictExcess(KeyStore* keys, size_t max_rows, int64_t clock, Workers workers);

}  // namespace embedvar
