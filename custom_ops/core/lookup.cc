#include "core/lookup.h"

#include <algorithm>

#include "core/error.h"
#include "core/reader.h"
#include "core/simd.h"

namespace embedvar {
namespace {

constexpr size_t kPromotionCost = 16 * Workers::kKeyCost;

struct Piece {
  size_t feature, first_bag, last_bag;
};

size_t CostOf(const Feature& feature, size_t width) {
  return feature.id_count() * (width + Workers::kKeyCost) + feature.bag_count * width;
}

void Pool(const Feature& feature, const Bags& bags, const float* const* rows, size_t width,
          Vectors<float> out) {
  Vectorized(width, [&, rows, out](size_t width) {
    const Columns columns{width};
    const Prefetcher prefetch(width * sizeof(float));
    const size_t ahead = Lookahead(width * sizeof(float)), count = bags.count();
    const bool scattered =
        out.stride > width && width <= 32;  // too short for the processor to follow
    const bool clipped = feature.max_norm > 0;
    for (size_t i = 0; i < ahead; ++i) prefetch(rows[i]);
    if (bags.plain() && !clipped) {
      for (size_t i = 0; i < count; ++i) {
        prefetch(rows[i + ahead]);
        if (scattered && i + ahead < count) prefetch(out[i + ahead]);
        columns.Copy(rows[i], out[i]);
      }
      return;
    }
    for (size_t bag = 0, i = 0; bag < count; ++bag) {
      float* sum = out[bag];
      columns.ForEach([=](size_t j) { sum[j] = 0; });
      for (const size_t end = bags.start(bag + 1); i < end; ++i) {
        prefetch(rows[i + ahead]);
        const float* row = rows[i];
        const float factor = bags.weight(i) * (clipped ? feature.Clip(columns.Dot(row, row)) : 1);
        columns.ForEach([=](size_t j) { sum[j] += factor * row[j]; });
      }
      const float scale = bags.Scale(bag);
      if (scale != 1) columns.ForEach([=](size_t j) { sum[j] *= scale; });
    }
  });
}

// `rows` are as Table::Reader gives them.
void Answer(const Feature& feature, const Piece& piece, const Bags& bags, const float* const* rows,
            size_t width, const LookupOutput& output) {
  Pool(feature, bags, rows, width, {output.vectors[piece.first_bag], output.vectors.stride});
  if (output.rows && feature.padding) {
    std::fill(output.rows + feature.FirstPosition(piece.first_bag) * width,
              output.rows + feature.FirstPosition(piece.last_bag) * width, 0.0f);
  }
  for (size_t i = 0; output.rows && i < bags.key_count(); ++i) {
    std::copy_n(rows[i], width, output.rows + bags.position(i) * width);
  }
}

// Cuts the features into pieces of about one task's cost, and returns the cost of them all.
template <class WidthOf>
size_t Cut(const std::vector<Feature>& features, const WidthOf& width_of,
           std::vector<Piece>* pieces) {
  size_t total_cost = 0;
  pieces->reserve(features.size());
  for (size_t f = 0; f < features.size(); ++f) {
    const size_t bags = features[f].bag_count, cost = CostOf(features[f], width_of(f));
    const size_t cuts = std::min(bags, cost / Workers::kTaskCost + 1);
    for (size_t k = 0; k < cuts; ++k)
      pieces->push_back({f, bags * k / cuts, bags * (k + 1) / cuts});
    total_cost += cost;
  }
  return total_cost;
}

}  // namespace

void Lookup(const std::vector<FetchedRows>& fetched, const std::vector<Feature>& features,
            const std::vector<LookupOutput>& outputs, Workers workers) {
  std::vector<Piece> pieces;
  const size_t cost = Cut(
      features, [&](size_t f) { return fetched[f].width; }, &pieces);
  workers.For(cost).ForEach(pieces.size(), [&](size_t p) {
    const auto [f, first, last] = pieces[p];
    const Bags bags(features[f], first, last);
    std::vector<const float*> rows(bags.key_count() + Table::Reader::kPadding);
    for (size_t i = 0; i < bags.key_count(); ++i) {
      const uint32_t number = fetched[f].numbers[bags.position(i)];
      if (number >= fetched[f].count) Fail(Fault::kBadInput, "an id's row was not fetched.");
      rows[i] = fetched[f].rows[number];
    }
    Answer(features[f], pieces[p], bags, rows.data(), fetched[f].width, outputs[f]);
  });
}

void Lookup(const std::vector<const Table*>& tables, const std::vector<Feature>& features,
            const std::vector<LookupOutput>& outputs, Workers workers) {
  std::vector<Piece> pieces;
  const size_t cost = Cut(
      features, [&](size_t f) { return tables[features[f].table]->width(); }, &pieces);
  const bool tiered = std::any_of(tables.begin(), tables.end(), std::mem_fn(&Table::tiered));
  std::vector<Table::ColdRows> cold(tiered ? pieces.size() : 0);
  workers.For(cost).ForEach(pieces.size(), [&](size_t p) {
    const size_t f = pieces[p].feature;
    const Table& table = *tables[features[f].table];
    About(table.name(), [&] {
      const Bags bags(features[f], pieces[p].first_bag, pieces[p].last_bag);
      Table::Reader reader(table, bags.keys(), bags.key_count());
      Answer(features[f], pieces[p], bags, reader.rows(), table.width(), outputs[f]);
      if (tiered) cold[p] = reader.TakeColdRows();
    });
  });
  if (!tiered) return;

  // Only now, since moving rows in waits for all of a table's readers.
  std::vector<std::vector<const Table::ColdRows*>> by_table(tables.size());
  std::vector<size_t> costs(tables.size());
  for (size_t p = 0; p < pieces.size(); ++p) {
    const size_t table = features[pieces[p].feature].table;
    by_table[table].push_back(&cold[p]);
    costs[table] += cold[p].rows.count() * (tables[table]->width() + kPromotionCost);
  }
  workers.ForEachByCost(costs, [&](size_t table, Workers) {
    for (const Table::ColdRows* rows : by_table[table]) tables[table]->Offer(*rows);
  });
}

void BringRows(const Table& table, const int64_t* keys, size_t count) {
  const size_t most = Workers::kTaskCost / (table.width() + Workers::kKeyCost) + 1;
  for (size_t done = 0; table.tiered() && done < count; done += most) {
    const auto cold =
        Table::Reader(table, keys + done, std::min(most, count - done)).TakeColdRows();
    table.Offer(cold);
  }
}

void WeightGradient(const Feature& feature, size_t width, const float* rows,
                    Vectors<const float> upstream, float* gradient, Workers workers) {
  const size_t bag_cost = CostOf(feature, width) / std::max<size_t>(feature.bag_count, 1) + 1;
  workers.ForRanges(feature.bag_count, bag_cost, [&](size_t first, size_t last) {
    const Bags bags(feature, first, last);
    const Columns columns{width};
    Vectorized([&] {
      for (size_t bag = 0; bag < bags.count(); ++bag) {
        const size_t begin = bags.start(bag), end = bags.start(bag + 1);
        float* by_position =
            gradient + feature.Offset(first + bag) - feature.FirstPosition(first + bag);
        const float scale = bags.Scale(bag);
        float along_output = 0;  // the upstream gradient times the bag's vector
        for (size_t i = begin; i < end; ++i) {
          const float* row = rows + bags.position(i) * width;
          const float clip = feature.max_norm > 0 ? feature.Clip(columns.Dot(row, row)) : 1;
          const float along_row = columns.Dot(upstream[first + bag], row) * clip * scale;
          by_position[bags.position(i)] = along_row;
          along_output += bags.weight(i) * along_row;
        }
        // A weight also pulls through the denominator.
        for (size_t i = begin; i < end && feature.combiner != Combiner::kSum; ++i) {
          const float slope = feature.combiner == Combiner::kMean ? 1 : bags.weight(i) * scale;
          by_position[bags.position(i)] -= along_output * scale * slope;
        }
      }
    });
  });
}

}  // namespace embedvar
