// The Python bindings. They check every size that a kernel relies on, then release the GIL.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "stack.h"
#include "targets.h"

namespace fastgru {

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

namespace {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
  // What `torch.cpu.get_capabilities` calls its dot products.
  std::string int8_dots = "", bfloat16_dots = "";
};

// Those that this processor runs, the best first.
std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  // PyTorch is asked, because zig's `__builtin_cpu_supports` always says no.
  const nb::object found = nb::module_::import_("torch.cpu").attr("get_capabilities")();
  const auto has = [&](const char* name) { return nb::cast<bool>(found.attr("get")(name, false)); };
  if (has("avx512_f") && has("avx512_bw") && has("avx512_dq") && has("avx512_vl"))
    sets.push_back({"avx512", &avx512::kernels, "avx512_vnni", "avx512_bf16"});
  if (has("avx2") && has("fma3") && has("f16c"))
    sets.push_back({"avx2", &avx2::kernels, "avx_vnni"});
#endif
#if defined(__aarch64__)
  sets.push_back({"neon", &baseline::kernels, "dot"});
#else
  sets.push_back({"baseline", &baseline::kernels});
#endif
  return sets;
}

// These change only under the GIL.
InstructionSet active;
std::vector<std::string> capabilities;
Processor processor;

void update_processor() {
  const auto has = [](const std::string& name) {
    return std::ranges::count(capabilities, name) > 0;
  };
  processor = {active.kernels, {has(active.int8_dots), has(active.bfloat16_dots)}};
}

template <class Kernel, class... Arguments>
void launch(Kernel Kernels::* kernel, int threads, const Arguments&... arguments) {
  const Kernel run = processor.kernels->*kernel;
  const nb::gil_scoped_release release;
  run(arguments..., std::max(threads, 1));
}

void stack_forward(nb::handle settings, nb::handle x, nb::handle h0, nb::handle weights,
                   nb::handle lengths, nb::handle reset, nb::handle multipliers, nb::handle saved,
                   nb::handle output, nb::handle h_n, int threads) {
  Stack stack(processor, settings, x, weights, lengths, reset, multipliers);
  const Tensor first = stack.like_input(Tensor(h0, "hx")), last(h_n, "h_n");
  const Lines result =
      stack.sequence(stack.like_input(Tensor(output, "the output")).required().result(),
                     stack.directions * stack.hidden);
  const bool saves = !saved.is_none();
  if (saves) stack.use_saved(Tensor(saved, "the saved gates").result());

  // In inference the layers write to the output and to one spare buffer in turn.
  const Scratch spare(saves || stack.layers == 1 ? 0 : sizeof(float) * stack.passed_floats());
  std::vector<Forward> each(stack.layers);
  for (Index index = 0; index < stack.layers; ++index) {
    const Index above = stack.layers - 1 - index;
    if (above && !saves)
      stack.each[index + 1].x = above % 2 ? stack.passed(spare.as<float>(), stack.type()) : result;
    each[index] = {stack.state(first, index), above ? stack.each[index + 1].x : result,
                   stack.state(last.result(), index)};
  }

  const nb::gil_scoped_release release;
  for (Index index = 0; index < stack.layers; ++index)
    stack.kernels->layer_forward(stack.each[index], each[index], std::max(threads, 1));
}

// `results` has the fields of `Gradients`, and `groups` is that of `Needs`.
void stack_backward(nb::handle settings, nb::handle x, nb::handle weights, nb::handle lengths,
                    nb::handle reset, nb::handle multipliers, nb::handle saved,
                    nb::handle grad_output, nb::handle grad_h_n, nb::handle results, Index groups,
                    int threads) {
  Stack stack(processor, settings, x, weights, lengths, reset, multipliers);
  stack.use_saved(Tensor(saved, "the saved gates"));
  const Tensor incoming(grad_output, "the output's gradient"), of_h_n(grad_h_n, "h_n's gradient");
  const Tensor of_x(results[0], "the input's gradient"), of_h0(results[1], "hx's gradient");
  const Tensor of_decay(results[3], "decay's gradient"), of_hold(results[4], "hold's gradient");
  const nb::object of_weights = results[2];
  if ((of_decay && !stack.each[0].decay) || (of_hold && !stack.each[0].hold[0]))
    throw std::invalid_argument("a multiplier that is not given has no gradient");

  const Index width = stack.directions * stack.hidden;
  const Scratch memory(stack.layers > 1 ? sizeof(float) * stack.capacity() * width : 0);
  const Lines between = stack.passed(memory.as<float>(), Type::float32);
  std::vector<Backward> each(stack.layers);
  for (Index index = 0; index < stack.layers; ++index) {
    Backward& io = each[index];
    io.grad_output = index + 1 < stack.layers ? between : stack.sequence(incoming, width);
    io.grad_x =
        index ? between : stack.sequence(of_x.holding<float>().result(), stack.each[0].features);
    io.grad_h_n = stack.state(of_h_n, index);
    io.grad_h0 = stack.state(of_h0.result(), index);
    io.grad_decay = stack.factor_gradient(of_decay, index, 0);
    io.groups = max(1, groups);
    for (Index direction = 0; direction < stack.directions; ++direction) {
      io.grad_hold[direction] = stack.factor_gradient(of_hold, index, direction);
      if (nb::len(of_weights))
        io.grad_weights[direction] = stack.weight_gradients(of_weights, index, direction, groups);
    }
  }

  const nb::gil_scoped_release release;
  for (Index index = stack.layers; index-- > 0;)
    stack.kernels->layer_backward(stack.each[index], each[index], std::max(threads, 1));
}

void loss_forward(nb::handle input, nb::handle wanted, nb::handle statistics, nb::handle result,
                  int threads) {
  const Tensor logits(input, "logits");
  const Targets targets(wanted, logits.size(0), logits.size(1));
  const Loss loss = targets.loss(logits, statistics);
  launch(&Kernels::loss_forward, threads, loss);
  loss.statistics[kStatistics * targets.rows] = targets.divisor;
  loss.statistics[kStatistics * targets.rows + 1] = targets.class_weights.mean;
  targets.reduce(loss.statistics, result);
}

void loss_backward(nb::handle input, nb::handle wanted, nb::handle statistics, nb::handle grad,
                   nb::handle result, int threads) {
  const Tensor logits(input, "logits"), gradient(result, "the logits' gradient");
  const Targets targets(wanted, logits.size(0), logits.size(1));
  const Loss loss = targets.loss(logits, statistics);
  const Matrix out = gradient.required().shaped({targets.rows, logits.size(1)}).result().matrix();
  if (gradient.type() != logits.type()) gradient.fail("has the wrong dtype");
  const std::vector<float> scales = targets.scales(Tensor(grad, "the loss's gradient").required());
  launch(&Kernels::loss_backward, threads, loss, scales.data(), out);
}

void linear_loss(nb::handle input, nb::handle weights, nb::handle bias, nb::handle wanted,
                 nb::handle scale, nb::handle result, nb::handle grad_input,
                 nb::handle grad_weights, nb::handle grad_biases, int threads) {
  const Tensor hidden(input, "hidden"), weight(weights, "weight");
  const Index rows = hidden.size(0), features = hidden.size(1), classes = weight.size(0);
  const Tensor grad_hidden(grad_input, "hidden's gradient"),
      grad_bias(grad_biases, "bias's gradient");
  const Tensor grad_weight(grad_weights, "weight's gradient");
  const Targets targets(wanted, rows, classes);
  std::vector<float> scales = targets.scales(Tensor(scale, "the loss's gradient")), losses(rows);
  LinearLoss layer = {
      .hidden = hidden.shaped({rows, features}).matrix(),
      .weight = weight.shaped({classes, features}).matrix(),
      .bias = Tensor(bias, "bias").shaped({classes}).line(),
      .classes = targets.classes.data(),
      .smoothing = targets.smoothing,
      .class_weights = targets.class_weights,
      .scales = scales.data(),
      .losses = losses.data(),
      .grad_hidden = grad_hidden.shaped({rows, features}).holding<float>().result().matrix(),
      .grad_weight = grad_weight.shaped({classes, features}).holding<float>().result().matrix(),
      .grad_bias = grad_bias.shaped({classes}).data<float>()};

  // Masked rows are dropped: the kernel reaches the others through tables.
  std::vector<Index> kept_classes, sources, destinations;
  if (targets.live < rows) {
    for (Index row = 0; row < rows; ++row) {
      if (targets.classes[row] < 0) {
        if (grad_hidden) std::fill_n(layer.grad_hidden.row(row).floats(), features, 0.0f);
        continue;
      }
      scales[sources.size()] = scales[row];
      kept_classes.push_back(targets.classes[row]);
      sources.push_back(layer.hidden.rows[row]);
      destinations.push_back(row * features);
    }
    layer.classes = kept_classes.data();
    layer.hidden.rows = {targets.live, 0, sources.data()};
    layer.grad_hidden.rows = {targets.live, 0, destinations.data()};
  }
  if (targets.live) {
    launch(&Kernels::linear_loss, threads, layer);
  } else {
    for (const Tensor& grad : {grad_weight, grad_bias})
      if (grad) std::fill_n(grad.data<float>(), grad.count(), 0.0f);
  }
  for (Index row = rows, kept = targets.live; row > kept;) {
    --row;
    losses[row] = targets.classes[row] < 0 ? 0 : losses[--kept];
  }
  targets.reduce(losses.data(), result);
}

// A float32 tensor in scratch memory, which is kept for later calls when the tensor goes.
nb::ndarray<nb::pytorch, float> recycled(std::vector<std::size_t> shape) {
  Index bytes = sizeof(float);
  for (const std::size_t size : shape)
    if (__builtin_mul_overflow(bytes, size, &bytes)) throw std::bad_alloc();
  auto memory = std::make_unique<Scratch>(bytes, true);
  const nb::capsule owner(memory.get(),
                          [](void* own) noexcept { delete static_cast<Scratch*>(own); });
  return {memory.release()->as<float>(), shape.size(), shape.data(), owner};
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
  Tensor::connect();
  active = instruction_sets().front();
  update_processor();

  define(module, "stack_forward", stack_forward);
  define(module, "stack_backward", stack_backward);
  define(module, "loss_forward", loss_forward);
  define(module, "loss_backward", loss_backward);
  define(module, "linear_loss", linear_loss);
  define(module, "recycled", recycled);
  module.def("use_thread_pool", [](std::uintptr_t address, bool always) {
    use_thread_pool(reinterpret_cast<ThreadPool>(address), always);
  });
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
    return names;
  });
  module.def("use_instruction_set", [](const std::string& name) {
    const auto sets = instruction_sets();
    const auto found = std::ranges::find(sets, name, &InstructionSet::name);
    if (found == sets.end()) throw std::invalid_argument("this processor does not run " + name);
    active = *found;
    update_processor();
  });
  module.def("use_capabilities", [](const std::vector<std::string>& names) {
    capabilities = names;
    update_processor();
  });
  module.def("lanes", [] { return processor.kernels->lanes; });
}
