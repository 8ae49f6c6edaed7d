// The optimizers' formulas for one row.
//
// A rule takes the summed gradient g, the row w and the row's slots, laid end to end in the order
// of Optimizer::slots(). `columns` decides how columns are visited, so that vector lanes and GPU
// threads can run the same text. Operations are in Keras's order, to round as Keras does.
#pragma once

#include <cmath>
#include <cstddef>

#include "core/hash.h"

namespace embedvar::rules {

struct Sgd {
  float rate;

  template <class Columns>
  EV_HOST_DEVICE void operator()(Columns columns, const float* g, float* w, float*) const {
    columns.ForEach([=, *this](size_t j) { w[j] -= g[j] * rate; });
  }
};

template <bool kNesterov>
struct Momentum {
  float rate, momentum;

  template <class Columns>
  EV_HOST_DEVICE void operator()(Columns columns, const float* g, float* w, float* m) const {
    columns.ForEach([=, *this](size_t j) {
      const float step = g[j] * rate, moved = m[j] * momentum - step;
      m[j] = moved;
      w[j] += kNesterov ? moved * momentum - step : moved;
    });
  }
};

struct Adagrad {
  float rate, epsilon;

  template <class Columns>
  EV_HOST_DEVICE void operator()(Columns columns, const float* g, float* w, float* sums) const {
    columns.ForEach([=, *this](size_t j) {
      const float gradient = g[j], sum = sums[j] + gradient * gradient;
      sums[j] = sum;
      w[j] -= rate * gradient / sqrtf(sum + epsilon);
    });
  }
};

struct RowWiseAdagrad {
  float rate, epsilon;

  template <class Columns>
  EV_HOST_DEVICE void operator()(Columns columns, const float* g, float* w, float* sum) const {
    const float total = *sum + columns.Sum([=](size_t j) { return g[j] * g[j]; }) / columns.width;
    *sum = total;
    Sgd{rate / sqrtf(total + epsilon)}(columns, g, w, nullptr);
  }
};

struct AdagradDecay {
  float rate, decay_rate, floor, periods_passed;

  template <class Columns>
  EV_HOST_DEVICE void operator()(Columns columns, const float* g, float* w, float* sums) const {
    const float periods_applied = sums[columns.width];
    if (periods_passed > periods_applied) {
      columns.ForEach([=, *this](size_t j) {
        const float decayed = sums[j] * decay_rate;
        sums[j] = decayed > floor ? decayed : floor;
      });
      sums[columns.width] = periods_applied + 1;
    }
    Adagrad{rate, 0}(columns, g, w, sums);
  }
};

template <bool kAmsgrad>
struct Adam {
  float corrected_rate, one_minus_beta_1, one_minus_beta_2, epsilon;

  template <class Columns>
  EV_HOST_DEVICE void operator()(Columns columns, const float* g, float* w, float* m) const {
    float* v = m + columns.width;
    float* peak = v + columns.width;
    columns.ForEach([=, *this](size_t j) {
      const float mean = m[j] + (g[j] - m[j]) * one_minus_beta_1;
      float square = v[j] + (g[j] * g[j] - v[j]) * one_minus_beta_2;
      m[j] = mean;
      v[j] = square;
      if constexpr (kAmsgrad) peak[j] = square = peak[j] > square ? peak[j] : square;
      w[j] -= mean * corrected_rate / (sqrtf(square) + epsilon);
    });
  }
};

// AdamAsync with apply_sparse_rmsprop.
struct RmsProp {
  float rate, beta_1, beta_2, one_minus_beta_2, epsilon;

  template <class Columns>
  EV_HOST_DEVICE void operator()(Columns columns, const float* g, float* w, float* m) const {
    float* v = m + columns.width;
    columns.ForEach([=, *this](size_t j) {
      const float square = beta_2 * v[j] + one_minus_beta_2 * g[j] * g[j];
      const float step = beta_1 * m[j] + rate * g[j] / sqrtf(square + epsilon);
      v[j] = square;
      m[j] = step;
      w[j] -= step;
    });
  }
};

struct FtrlSettings {
  float rate, power, l1, l2, shrinkage;

  // The usual power has an instruction of its own.
  template <bool kRoot>
  EV_HOST_DEVICE float Raise(float x) const {
    return kRoot ? sqrtf(x) : powf(x, power);
  }
};

template <bool kRoot>
struct Ftrl : FtrlSettings {
  template <class Columns>
  EV_HOST_DEVICE void operator()(Columns columns, const float* g, float* w, float* sums) const {
    float* linear = sums + columns.width;
    columns.ForEach([=, *this](size_t j) {
      const float sum = sums[j] + g[j] * g[j], raised = Raise<kRoot>(sum);
      const float shrunk = g[j] + 2 * shrinkage * w[j];
      const float z = linear[j] + (shrunk - (raised - Raise<kRoot>(sums[j])) / rate * w[j]);
      const float capped = z > l1 ? l1 : z, clipped = capped < -l1 ? -l1 : capped;
      linear[j] = z;
      sums[j] = sum;
      w[j] = (clipped - z) / (raised / rate + 2 * l2);
    });
  }
};

// Group lasso: l1 acts on the norm of the row, so a row becomes zero as a whole.
template <bool kRoot>
struct GroupFtrl : FtrlSettings {
  template <class Columns>
  EV_HOST_DEVICE void operator()(Columns columns, const float* g, float* w, float* sums) const {
    float* linear = sums + columns.width;
    columns.ForEach([=, *this](size_t j) {
      const float shrunk = g[j] + 2 * shrinkage * w[j];
      const float raised = Raise<kRoot>(sums[j] + shrunk * shrunk);
      linear[j] += shrunk - (raised - Raise<kRoot>(sums[j])) / rate * w[j];
      sums[j] += g[j] * g[j];
      w[j] = raised / rate + 2 * l2;  // the denominator, until the norm is known
    });
    const float norm = sqrtf(columns.Sum([=](size_t j) { return linear[j] * linear[j]; }));
    if (norm > l1) {
      const float pull = (l1 - norm) / norm;
      columns.ForEach([=](size_t j) { w[j] = linear[j] * pull / w[j]; });
    } else {
      columns.ForEach([=](size_t j) { w[j] = 0; });
    }
  }
};

}  // namespace embedvar::rules
