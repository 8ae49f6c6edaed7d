// The grouped lookup, and the gradient of its weights.
#pragma once

#include <vector>

#include "core/feature.h"
#include "core/table.h"
#include "core/workers.h"

namespace embedvar {

struct LookupOutput {
  Vectors<float> vectors;
  // Optional: each id's row by position, unclipped. Gradients through weights and `max_norm` need
  // the rows as they were read, and the table may have moved on by then.
  float* rows = nullptr;
};

void Lookup(const std::vector<const Table*>& tables, const std::vector<Feature>& features,
            const std::vector<LookupOutput>& outputs, Workers workers);

// The same, over rows that have been fetched already for each feature.
struct FetchedRows {
  size_t width;
  const float* const* rows;  // of the table's distinct keys
  size_t count;
  const uint32_t* numbers;  // of each id's key among those, by position
};
void Lookup(const std::vector<FetchedRows>& fetched, const std::vector<Feature>& features,
            const std::vector<LookupOutput>& outputs, Workers workers);

// Moves the cold rows of these keys into memory, as far as they fit.
void BringRows(const Table& table, const int64_t* keys, size_t count);

// Writes the gradient of each weight, laid out like the weights. Padding's is left alone.
void WeightGradient(const Feature& feature, size_t width, const float* rows,
                    Vectors<const float> upstream, float* gradient, Workers workers);

}  // namespace embedvar
