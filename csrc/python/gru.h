// A GRU's tensors as the core's views, with every size checked. `fastgru/backends/interface.py`
// describes the tensors.
#pragma once

#include <algorithm>
#include <vector>

#include "tensor.h"

namespace fastgru {

// What forward and backward both take.
class GruArguments {
 public:
  Gru gru;
  Input input;

  // `options` lacks the instruction set and all that the tensors tell. Without lengths, an x of two
  // dimensions is a single step; with them it is packed.
  GruArguments(const Gru& options, const InstructionSet& set, nb::handle x, nb::handle weights,
               nb::handle layout, nb::handle multipliers, nb::handle saved)
      : gru(options), x_(x, "the input") {
    if (x_.rank() != 2 && x_.rank() != 3) x_.fail("must have 2 or 3 dimensions");
    gru.features = x_.size(-1);
    gru.set = set;
    input.schedule = {x_.rank() == 3 ? x_.size(0) : 1, x_.size(-2)};
    if (!layout.is_none()) read_layout(layout);
    input.x = sequence(x_, gru.features);
    if (!multipliers.is_none()) read_multipliers(multipliers);

    // Frozen weights are strips, which have three dimensions.
    const bool frozen = nb::len(weights) && Tensor(weights[0], "a weight").rank() == 3;
    if (frozen && !saved.is_none())
      throw std::invalid_argument("frozen weights have no backward pass");
    weights_ = read_weights(weights, [&](const Tensor& weight, const Tensor& bias, Index inputs) {
      if (frozen) return Linear{.frozen = weight.strips(gru.hidden, inputs, set.lanes)};
      return linear(like_input(weight), like_input(bias), inputs);
    });
    gru.weights = weights_.data();
    if (const Tensor gates{saved, "the saved gates"})
      input.saved = gates.shaped({saved_floats(gru, input)}).result().data<float>();
  }

  // A tensor with `width` values for each position of the input.
  Lines sequence(const Tensor& tensor, Index width) const {
    if (x_.rank() == 3) return tensor.shaped({x_.size(0), x_.size(1), width}).lines();
    return tensor.shaped({x_.size(0), width}).lines(input.schedule.starts);
  }

  // A cell's state is a matrix.
  Lines state(const Tensor& tensor) const {
    const Index batch = input.schedule.batch, count = gru.layers * gru.directions;
    if (x_.rank() == 2 && !input.schedule.packed && count == 1)
      return tensor.shaped({batch, gru.hidden}).lines();
    Lines lines = tensor.shaped({count, batch, gru.hidden}).lines();
    lines.layer_step = gru.directions * lines.outer_step;
    return lines;
  }

  // Threads add to it at once, so they may share only the axes that one of them sums over.
  Lines factor_gradient(const Tensor& tensor, const Lines& given, Index direction) const {
    if (!tensor) return {};
    if (!given) throw std::invalid_argument("a multiplier that is not given has no gradient");
    const Index width = tensor.holding<float>().dense().size(-1);
    if ((width != 1 && width != gru.hidden) ||
        tensor.count() != tensor.size(0) * input.schedule.capacity() * gru.directions * width)
      tensor.fail("has the wrong shape");
    return factor(tensor, direction, width);
  }

  // With `groups`, each tensor has a first axis of that size.
  std::vector<Weights> weight_gradients(nb::handle list, Index groups) const {
    if (groups < 0 || (groups && (input.schedule.packed || input.schedule.batch % groups)))
      throw std::invalid_argument("the groups must divide the rows, which may not be packed");
    const auto first_group = [&](const Tensor& tensor) {
      if (!groups || !tensor) return tensor.result();
      if (tensor.holding<float>().size(0) != groups) tensor.fail("has the wrong shape");
      return tensor.result().select(0, 0);
    };
    return read_weights(list, [&](const Tensor& weight, const Tensor& bias, Index inputs) {
      return linear(first_group(weight), first_group(bias.holding<float>()), inputs);
    });
  }

  const Tensor& like_input(const Tensor& tensor) const {
    if (tensor && tensor.type() != x_.type()) tensor.fail("does not have the input's dtype");
    return tensor;
  }

 private:
  // `list` is in the order of `nn.GRU.parameters()`. view(weight, bias, inputs) makes a Linear.
  template <class View>
  std::vector<Weights> read_weights(nb::handle list, const View& view) const {
    const Index total = nb::len(list), count = total / gru.layers / gru.directions;
    if ((count != 2 && count != 4) || count * gru.layers * gru.directions != total)
      throw std::invalid_argument("each layer and direction has 2 or 4 weights");
    std::vector<Weights> all(total / count);
    for (Index i = 0; i < total / count; ++i) {
      const auto read = [&](Index at, Index inputs) {
        const Tensor weight(list[i * count + at], "a weight");
        if (count == 2) return view(weight.required(), Tensor(nb::none(), "a bias"), inputs);
        return view(weight.required(), Tensor(list[i * count + at + 2], "a bias").required(),
                    inputs);
      };
      all[i] = {read(0, i < gru.directions ? gru.features : gru.directions * gru.hidden),
                read(1, gru.hidden)};
    }
    return all;
  }

  Linear linear(const Tensor& weight, const Tensor& bias, Index inputs) const {
    return {weight.shaped({3 * gru.hidden, inputs}).matrix(), bias.shaped({3 * gru.hidden}).line()};
  }

  // A tensor with a sequence for each layer.
  Lines sequences(const Tensor& tensor, Index width) const {
    Lines lines = sequence(tensor.select(0, 0), width);
    lines.layer_step = tensor.stride(0);
    return lines;
  }

  // One direction of `decay` or `hold`, or of a gradient of theirs with `width` units.
  Lines factor(const Tensor& tensor, Index direction, Index width) const {
    if (!tensor) return {};
    const Index layers = gru.layers, directions = gru.directions;
    const Tensor whole = x_.rank() == 3
                             ? tensor.expanded({layers, x_.size(0), x_.size(1), directions, width})
                             : tensor.expanded({layers, x_.size(0), directions, width});
    return sequences(whole.select(-2, direction), width);
  }

  void read_multipliers(nb::handle given) {
    const Tensor decay(given.attr("decay"), "decay"), hold(given.attr("hold"), "hold");
    if (decay && gru.directions != 1) decay.fail("has one direction");
    input.decay = factor(decay, 0, gru.hidden);
    for (Index direction = 0; direction < gru.directions; ++direction)
      input.hold[direction] = factor(hold, direction, gru.hidden);
    input.recurrent_mask = state(Tensor(given.attr("recurrent_mask"), "the recurrent mask"));
    if (const Tensor dropout{given.attr("dropout_masks"), "dropout's masks"}) {
      if (dropout.size(0) != gru.layers - 1) dropout.fail("have the wrong shape");
      input.dropout_mask = sequences(dropout, gru.directions * gru.hidden);
    }
  }

  void read_layout(nb::handle given) {
    if (const Tensor lengths{given.attr("lengths"), "lengths"}) read_lengths(lengths);
    const Tensor resets(given.attr("reset"), "reset");
    if (resets && resets.count() != input.schedule.capacity()) resets.fail("has the wrong shape");
    input.schedule.resets = resets.data<bool>();
  }

  void read_lengths(const Tensor& given) {
    Schedule& schedule = input.schedule;
    schedule.packed = x_.rank() == 2;
    if (schedule.packed) schedule.batch = given.size(0);
    const Index* const values = given.shaped({schedule.batch}).data<Index>();
    const std::vector<Index> lengths(values, values + schedule.batch);
    const auto [shortest, longest] = std::ranges::minmax(lengths);
    if (shortest < 0 || longest > x_.size(0))
      given.fail("must lie between 0 and the number of steps");
    if (schedule.packed) schedule.steps = longest;
    tables_.resize(2 * schedule.batch + schedule.steps + 1);
    schedule.rank_rows(lengths.data(), tables_.data());
    if (schedule.packed &&
        (!std::is_sorted(lengths.rbegin(), lengths.rend()) || schedule.positions() != x_.size(0)))
      given.fail("of packed input must not grow, and must add up to its rows");
  }

  const Tensor x_;
  std::vector<Weights> weights_;
  std::vector<Index> tables_;  // of the schedule
};

}  // namespace fastgru
