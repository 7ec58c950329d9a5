// The Python bindings. They turn tensors into checked views, release the GIL and call the core.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#ifndef _WIN32
#include <pthread.h>
#endif

#include <memory>

#include "gru.h"

namespace fastgru {
namespace {

// These change only under the GIL. Tests choose other values than the best.
InstructionSet chosen_set;
bool dots_allowed = true;
Threads torch_pool;

InstructionSet active_set() {
  return dots_allowed ? chosen_set
                      : InstructionSet{chosen_set.name, chosen_set.kernels, chosen_set.lanes};
}

Threads from_pool(int count) { return {std::max(count, 1), torch_pool.pool, torch_pool.always}; }

// Calls a function of the core, first for the size of its workspace and then with one.
template <class Function, class... Arguments>
void run(Function function, const Arguments&... arguments) {
  const nb::gil_scoped_release release;
  const PooledMemory workspace(function(arguments..., nullptr));
  function(arguments..., workspace.data());
}

void stack_forward(const Gru& options, nb::handle x, nb::handle h0, nb::handle weights,
                   nb::handle layout, nb::handle multipliers, nb::handle saved, nb::handle output,
                   nb::handle h_n, int threads) {
  const GruArguments call(options, active_set(), x, weights, layout, multipliers, saved);
  const Forward io = {
      .h0 = call.state(call.like_input(Tensor(h0, "hx"))),
      .output = call.sequence(call.like_input(Tensor(output, "the output")).required().result(),
                              options.directions * options.hidden),
      .h_n = call.state(Tensor(h_n, "h_n").result())};
  run(forward, call.gru, call.input, io, from_pool(threads));
}

// `results` is a `Gradients` to fill, and `groups` is that of `Needs`.
void stack_backward(const Gru& options, nb::handle x, nb::handle weights, nb::handle layout,
                    nb::handle multipliers, nb::handle saved, nb::handle grad_output,
                    nb::handle grad_h_n, nb::handle results, Index groups, int threads) {
  const GruArguments call(options, active_set(), x, weights, layout, multipliers, saved);
  if (!call.input.saved) throw std::invalid_argument("backward needs the saved gates");
  const Tensor of_x(results.attr("x"), "the input's gradient");
  const Tensor of_decay(results.attr("decay"), "decay's gradient");
  const Tensor of_hold(results.attr("hold"), "hold's gradient");
  const nb::object listed = results.attr("weights");
  std::vector<Weights> of_weights;
  if (nb::len(listed)) of_weights = call.weight_gradients(listed, groups);
  Backward io = {.grad_output = call.sequence(Tensor(grad_output, "the output's gradient"),
                                              options.directions * options.hidden),
                 .grad_h_n = call.state(Tensor(grad_h_n, "h_n's gradient")),
                 .grad_x = call.sequence(of_x.holding<float>().result(), call.gru.features),
                 .grad_h0 = call.state(Tensor(results.attr("h0"), "hx's gradient").result()),
                 .grad_weights = of_weights.empty() ? nullptr : of_weights.data(),
                 .grad_decay = call.factor_gradient(of_decay, call.input.decay, 0),
                 .groups = of_weights.empty() ? 1 : max(1, groups)};
  for (Index direction = 0; direction < options.directions; ++direction)
    io.grad_hold[direction] = call.factor_gradient(of_hold, call.input.hold[0], direction);
  run(backward, call.gru, call.input, io, from_pool(threads));
}

StoredMatrix read_stored(const Tensor& weight, Index gates) {
  if (gates != 1 && gates != 3) throw std::invalid_argument("a matrix has 1 or 3 gates");
  const Index hidden = weight.size(0) / gates, inputs = weight.size(1);
  return {.values = weight.shaped({gates * hidden, inputs}).dense().address(),
          .format = weight.format(),
          .hidden = hidden,
          .inputs = inputs,
          .bias = nullptr,
          .gates = gates};
}

// The shape of a matrix's strips. They are sparse only if that makes them smaller.
std::vector<Index> packed_shape(nb::handle weight, Index gates) {
  const StoredMatrix matrix = read_stored(Tensor(weight, "the weight"), gates);
  const Index lanes = chosen_set.lanes, width = lanes * Strips::per_lane(matrix.format);
  const Index strips = gates * ceil_div(matrix.hidden, lanes);
  const Index length = Strips::vectors(matrix.format, matrix.inputs);
  const Index vectors = packed_bytes(chosen_set, matrix) / sizeof(float) / lanes;
  if (vectors < strips * length) return {vectors, 1, width};
  return {strips, length, width};
}

// Fills `result` with the strips of a matrix.
void pack_strips(nb::handle weight, nb::handle biases, nb::handle scales, nb::handle result,
                 Index gates) {
  const Tensor bias(biases, "the bias"), scale(scales, "the scale"), out(result, "the strips");
  StoredMatrix matrix = read_stored(Tensor(weight, "the weight"), gates);
  matrix.bias = bias.required().shaped({gates * matrix.hidden}).data<float>();
  matrix.scale = scale.shaped({gates * matrix.hidden}).data<float>();
  if (matrix.format == Format::int8) scale.required();
  if (out.format() != matrix.format) out.fail("have the wrong dtype");
  const std::vector<Index> shape = packed_shape(weight, gates);
  pack(chosen_set, matrix, out.shaped({shape[0], shape[1], shape[2]}).result().address());
}

void frozen_linear(nb::handle input, nb::handle strips, nb::handle result, int threads) {
  const Tensor x(input, "the input"), output(result, "the output");
  const Index rows = x.size(0), inputs = x.size(1), outputs = output.size(1);
  const FrozenLinear layer = {
      outputs, inputs, active_set(),
      Tensor(strips, "the strips").strips(outputs, inputs, chosen_set.lanes, /*gates=*/1)};
  run(linear_forward, layer, x.shaped({rows, inputs}).matrix(),
      output.shaped({rows, outputs}).result().data<float>(), from_pool(threads));
}

// `given` is a `Targets` of `loss_interface.py`, whose classes have at most two dimensions.
Targets read_targets(nb::handle given, Index rows, Index class_count, std::vector<Index>& table) {
  const Tensor classes(given.attr("classes"), "target"), lengths(given.attr("lengths"), "lengths");
  const Tensor weights(given.attr("class_weight"), "class_weight");
  if (classes.required().count() != rows || classes.rank() > 2) classes.fail("has the wrong shape");
  const Index steps = classes.rank() ? classes.size(-1) : 1;
  const auto reduction = nb::cast<std::string>(given.attr("reduction"));
  const Labels labels = {.rows = rows,
                         .steps = steps,
                         .classes = classes.data<Index>(),
                         .lengths = lengths.shaped({rows / steps}).data<Index>(),
                         .class_weights = weights.shaped({class_count}).data<float>(),
                         .ignore_index = nb::cast<Index>(given.attr("ignore_index")),
                         .smoothing = nb::cast<float>(given.attr("smoothing")),
                         .reduction = reduction == "none"  ? Reduction::none
                                      : reduction == "sum" ? Reduction::sum
                                                           : Reduction::mean};
  table.resize(rows);
  return Targets(labels, class_count, table.data());
}

// A loss or its gradient.
const Tensor& like_loss(const Tensor& tensor, const Targets& targets) {
  tensor.holding<float>();
  return targets.reduction == Reduction::none ? tensor.shaped({targets.rows}) : tensor.shaped({});
}

Loss read_loss(nb::handle input, nb::handle targets, nb::handle stats, std::vector<Index>& table) {
  const Tensor logits(input, "logits"), statistics(stats, "the statistics");
  const Index rows = logits.size(0), classes = logits.size(1);
  return {logits.shaped({rows, classes}).matrix(), read_targets(targets, rows, classes, table),
          statistics.required().shaped({kStatistics * rows + 2}).data<float>()};
}

void masked_forward(nb::handle logits, nb::handle targets, nb::handle stats, nb::handle result,
                    int threads) {
  std::vector<Index> table;
  const Loss loss = read_loss(logits, targets, stats, table);
  float* const out = like_loss(Tensor(result, "the loss").required(), loss.targets).data<float>();
  loss.statistics[kStatistics * loss.targets.rows] = loss.targets.divisor;
  loss.statistics[kStatistics * loss.targets.rows + 1] = loss.targets.mean_class_weight;
  const InstructionSet set = active_set();
  const Threads team = from_pool(threads);
  const nb::gil_scoped_release release;
  loss_forward(set, loss, out, team);
}

void masked_backward(nb::handle logits, nb::handle targets, nb::handle stats, nb::handle grad,
                     nb::handle result, int threads) {
  std::vector<Index> table;
  const Loss loss = read_loss(logits, targets, stats, table);
  const Tensor gradient(result, "the logits' gradient");
  const Matrix out =
      gradient.required().shaped({loss.targets.rows, loss.logits.columns()}).result().matrix();
  if (out.first.type != loss.logits.first.type) gradient.fail("has the wrong dtype");
  const Line scale = like_loss(Tensor(grad, "the loss's gradient").required(), loss.targets).line();
  const InstructionSet set = active_set();
  const Threads team = from_pool(threads);
  const nb::gil_scoped_release release;
  loss_backward(set, loss, scale, out, team);
}

void fused_linear_loss(nb::handle input, nb::handle weights, nb::handle bias, nb::handle targets,
                       nb::handle grad, nb::handle result, nb::handle grad_hidden,
                       nb::handle grad_weight, nb::handle grad_bias, int threads) {
  const Tensor hidden(input, "hidden"), weight(weights, "weight");
  const Index rows = hidden.size(0), features = hidden.size(1), classes = weight.size(0);
  const auto gradient = [&](nb::handle given, const char* name, Index count) {
    return Tensor(given, name).shaped({count, features}).holding<float>().result().matrix();
  };
  std::vector<Index> table;
  const LinearLoss layer = {
      .hidden = hidden.shaped({rows, features}).matrix(),
      .weight = weight.shaped({classes, features}).matrix(),
      .bias = Tensor(bias, "bias").shaped({classes}).line(),
      .targets = read_targets(targets, rows, classes, table),
      .grad_hidden = gradient(grad_hidden, "hidden's gradient", rows),
      .grad_weight = gradient(grad_weight, "weight's gradient", classes),
      .grad_bias = Tensor(grad_bias, "bias's gradient").shaped({classes}).data<float>()};
  const Line scale = like_loss(Tensor(grad, "the loss's gradient"), layer.targets).line();
  float* const out = like_loss(Tensor(result, "the loss").required(), layer.targets).data<float>();
  run(linear_loss, active_set(), layer, scale, out, from_pool(threads));
}

// A float32 vector in pooled memory, which is kept for later calls when the tensor goes.
nb::ndarray<nb::pytorch, float> recycled(Index floats) {
  if (floats < 1 || floats > Index{1} << 56) throw std::bad_alloc();
  auto memory = std::make_unique<PooledMemory>(sizeof(float) * floats, true);
  const nb::capsule owner(memory.get(),
                          [](void* own) noexcept { delete static_cast<PooledMemory*>(own); });
  return {memory.release()->data(), {std::size_t(floats)}, owner};
}

void describe_gru(Gru* self, Index layers, Index directions, Index hidden, bool reset_after,
                  bool relu, bool bfloat16_dots) {
  if (layers < 1 || hidden < 1 || hidden > 1 << 30 || (directions != 1 && directions != 2))
    throw std::invalid_argument("there are 1 or 2 directions, and at least one layer and unit");
  new (self) Gru{layers, directions, 0, hidden, !reset_after, relu, bfloat16_dots};
}

// Binds a function whose arguments are positional, and may be None where they are tensors.
// Running out of memory is a RuntimeError, as in PyTorch.
template <class Result, class... Arguments>
void define(nb::module_& module, const char* name, Result (*function)(Arguments...)) {
  const auto guarded = [function](Arguments... arguments) -> Result {
    try {
      return function(arguments...);
    } catch (const std::bad_alloc&) {
      throw std::runtime_error("not enough memory for fastgru's C++ kernel");
    }
  };
  module.def(name, guarded, ((void)sizeof(Arguments), nb::arg().none())...);
}

}  // namespace
}  // namespace fastgru

NB_MODULE(_cpu, module) {
  using namespace fastgru;
  using namespace nb::literals;
  Tensor::connect();
  chosen_set = instruction_sets().front();
  nb::set_leak_warnings(false);  // cached plans hold a `Gru` until the process ends
#ifndef _WIN32
  // A forked child inherits the pool's record of its threads but not the threads, and would hang.
  pthread_atfork(nullptr, nullptr, [] { torch_pool.pool = nullptr; });
#endif

  nb::class_<Gru>(module, "Gru")
      .def("__init__", describe_gru, "layers"_a, "directions"_a, "hidden"_a, "reset_after"_a = true,
           "relu"_a = false, "bfloat16_dots"_a = false);
  define(module, "stack_forward", stack_forward);
  define(module, "stack_backward", stack_backward);
  define(module, "packed_shape", packed_shape);
  define(module, "pack", pack_strips);
  define(module, "linear", frozen_linear);
  define(module, "loss_forward", masked_forward);
  define(module, "loss_backward", masked_backward);
  define(module, "linear_loss", fused_linear_loss);
  define(module, "recycled", recycled);
  module.def("use_thread_pool", [](std::uintptr_t address, bool always) {
    torch_pool = {.pool = reinterpret_cast<ThreadPool>(address), .always = always};
  });
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
    return names;
  });
  module.def("use_instruction_set", [](const std::string& name) {
    for (const InstructionSet& set : instruction_sets())
      if (set.name == name) return void(chosen_set = set);
    throw std::invalid_argument("this processor does not run " + name);
  });
  module.def("use_dot_products", [](bool allowed) { dots_allowed = allowed; });
}
