// A loss's targets and reduction, checked. The fields are those of `loss_interface.Targets`.
#pragma once

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "tensor.h"

namespace fastgru {

struct Targets {
  Index rows, live = 0;
  std::vector<Index> classes;  // of each row, or -1 where it is masked
  float smoothing, divisor = 1;
  ClassWeights class_weights;
  bool reduced;

  Targets(nb::handle fields, Index rows, Index class_count) : rows(rows) {
    using Fields = std::tuple<nb::handle, nb::handle, nb::handle, Index, float, std::string>;
    const auto [target, live_steps, class_weight, ignored, label_smoothing, reduction] =
        nb::cast<Fields>(fields);
    const Tensor table(target, "target");
    if (table.required().count() != rows || table.rank() > 2) table.fail("has the wrong shape");
    const Index steps = table.rank() ? table.size(-1) : 1;
    const Index* const given = table.data<Index>();
    const Index* const lengths = Tensor(live_steps, "lengths").shaped({rows / steps}).data<Index>();
    const float* const weights =
        Tensor(class_weight, "class_weight").shaped({class_count}).data<float>();
    classes.assign(rows, -1);
    for (Index first = 0, sequence = 0; first < rows; first += steps, ++sequence)
      for (Index step = 0; step < (lengths ? min(steps, lengths[sequence]) : steps); ++step) {
        const Index wanted = given[first + step];
        if (wanted == ignored) continue;
        if (wanted < 0 || wanted >= class_count)
          throw std::out_of_range("target " + std::to_string(wanted) + " is out of bounds for " +
                                  std::to_string(class_count) + " classes");
        classes[first + step] = wanted;
        ++live;
      }
    smoothing = label_smoothing;
    class_weights.each = weights;
    if (weights && smoothing > 0) class_weights.mean = sum(weights, class_count) / class_count;
    reduced = reduction != "none";
    if (reduction == "mean") divisor = weights ? live_weight() : max(1, live);
  }

  static double sum(const float* values, Index count) {
    return std::reduce(values, values + count, 0.0, std::plus<double>());
  }

  // Targets that weigh nothing give a mean of zero, as when none is live.
  float live_weight() const {
    double total = 0;
    for (const Index wanted : classes)
      if (wanted >= 0) total += class_weights.each[wanted];
    return total == 0 ? std::numeric_limits<float>::infinity() : total;
  }

  Loss loss(const Tensor& logits, nb::handle statistics) const {
    const Tensor kept(statistics, "the statistics");
    return {logits.shaped({rows, logits.size(1)}).matrix(), classes.data(), smoothing,
            kept.required().shaped({kStatistics * rows + 2}).data<float>(), class_weights};
  }

  // Each row's factor in the gradient, given the result's, which is 1 if absent.
  std::vector<float> scales(const Tensor& grad) const {
    if (!grad) return std::vector<float>(rows, 1 / divisor);
    if (reduced) return std::vector<float>(rows, *grad.shaped({}).data<float>() / divisor);
    const Line line = grad.shaped({rows}).holding<float>().line();
    std::vector<float> each(rows);
    for (Index row = 0; row < rows; ++row) each[row] = line.floats()[line.axis[row]];
    return each;
  }

  void reduce(const float* losses, nb::handle loss) const {
    const Tensor result(loss, "the loss");
    result.required();
    if (reduced)
      *result.shaped({}).data<float>() = sum(losses, rows) / divisor;
    else
      std::copy_n(losses, rows, result.shaped({rows}).data<float>());
  }
};

}  // namespace fastgru
