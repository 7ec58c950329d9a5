// Tests the core with no Python, on each instruction set. `make sanitize` runs it under
// ThreadSanitizer, and test_neon.py under an emulator.
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <random>

#include "core_support.h"

#define CHECK(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::exit(1)

std::atomic<Index> allocations;

void* operator new(std::size_t bytes) { return ++allocations, std::malloc(bytes); }
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, std::size_t) noexcept { std::free(data); }

using Floats = std::vector<float>;

// A stack of two layers with random weights, and an input for it.
struct Model {
  std::deque<Floats> arrays;
  std::mt19937 generator;
  Weights weights[2];
  Gru gru;
  Input input;

  Model(const InstructionSet& set, Index steps, Index batch, Index hidden, bool reset_before)
      : weights{layer(hidden), layer(hidden)},
        gru{2, 1, hidden, hidden, reset_before, false, false, set, weights},
        input{{steps, batch}, lines(random(steps * batch * hidden, 1), steps, batch, hidden)} {}

  float* random(Index count, float bound) {
    Floats& values = arrays.emplace_back(count);
    for (float& value : values) value = std::uniform_real_distribution(-bound, bound)(generator);
    return values.data();
  }

  Weights layer(Index hidden) {
    const auto linear = [&] {
      return Linear{dense(random(3 * hidden * hidden, 1 / std::sqrt(hidden)), 3 * hidden, hidden),
                    {random(3 * hidden, 0.1f)}};
    };
    return {linear(), linear()};
  }

  void freeze() {
    for (Weights& own : weights)
      for (Linear* linear : {&own.input, &own.hidden}) {
        const StoredMatrix matrix = {linear->weight.first.data, Format::float32, gru.hidden,
                                     gru.hidden, linear->bias.floats()};
        float* const memory = arrays.emplace_back(packed_bytes(gru.set, matrix) / 4).data();
        linear->frozen = pack(gru.set, matrix, memory);
      }
  }

  Index values() const { return input.schedule.capacity() * gru.hidden; }
  Lines sequence(Floats& data) const {
    return lines(data.data(), input.schedule.steps, input.schedule.batch, gru.hidden);
  }
};

// The output of a model whose reset comes after the product, from its formulas in float64.
std::vector<double> exact_output(const Model& model) {
  const Index hidden = model.gru.hidden, step = model.input.schedule.batch * hidden;
  std::vector<double> x(model.input.x.first.floats(),
                        model.input.x.first.floats() + model.values());
  const std::vector<double> zeros(hidden);
  for (const Weights& weights : model.weights) {
    std::vector<double> output(x.size());
    for (Index at = 0; at < model.values(); at += hidden)
      for (Index unit = 0; unit < hidden; ++unit) {
        const double* const state = at < step ? zeros.data() : &output[at - step];
        const auto sum = [&](const Linear& linear, Index gate, const double* row) {
          const float* const own = linear.weight.row(gate * hidden + unit).floats();
          return std::inner_product(row, row + hidden, own,
                                    double(linear.bias.floats()[gate * hidden + unit]));
        };
        const auto gate = [&](Index i) {
          return 1 / (1 + std::exp(-sum(weights.input, i, &x[at]) - sum(weights.hidden, i, state)));
        };
        const double n =
            std::tanh(sum(weights.input, 2, &x[at]) + gate(0) * sum(weights.hidden, 2, state));
        output[at + unit] = n + gate(1) * (state[unit] - n);
      }
    x = output;
  }
  return x;
}

// The output, a loss on it, and the gradients of the input and of one weight.
std::vector<Floats> train(Model& model, Threads threads) {
  const Index hidden = model.gru.hidden, rows = model.values() / hidden;
  Floats saved(saved_floats(model.gru, model.input)), output(model.values()), loss(1);
  Floats grad = output, grad_x = output;
  Input input = model.input;
  input.saved = saved.data();
  run(forward, model.gru, input, Forward{.output = model.sequence(output)}, threads);

  std::vector<Index> classes(rows, 1), table(rows);
  const LinearLoss layer = {.hidden = dense(output.data(), rows, hidden),
                            .weight = model.weights[0].input.weight,
                            .targets = {{rows, 1, classes.data()}, 3 * hidden, table.data()},
                            .grad_hidden = dense(grad.data(), rows, hidden)};
  run(linear_loss, model.gru.set, layer, Line{}, loss.data(), threads);

  const Weights grads[] = {model.layer(hidden), model.layer(hidden)};
  run(backward, model.gru, input,
      Backward{model.sequence(grad), {}, model.sequence(grad_x), {}, grads}, threads);
  const float* const of_weight = grads[0].hidden.weight.first.floats();
  return {output, loss, grad_x, Floats(of_weight, of_weight + 3 * hidden * hidden)};
}

void test_any_team_gives_the_same_bits(Model model) {
  const std::vector<Floats> alone = train(model, {4});
  for (const ThreadPool pool : {pool_of<2>, pool_of<3>, pool_of<4>})
    CHECK(train(model, {4, pool, true}) == alone);
}

// Threads share frozen weights. Each has its own state and workspace, and goes a step at a time.
void test_streams_allocate_nothing_and_equal_one_call(const InstructionSet& set, Index hidden) {
  Model model(set, 6, 1, hidden, false);
  const std::vector<double> exact = exact_output(model);
  model.freeze();
  Floats whole(model.values());
  run(forward, model.gru, model.input, Forward{.output = model.sequence(whole)}, Threads{});
  for (Index i = 0; i < model.values(); ++i) CHECK(std::abs(whole[i] - exact[i]) < 1e-5);

  const auto stream = [&](bool counts) {
    Floats output(model.values()), state(2 * hidden);
    const Lines states = lines(state.data(), 1, 1, hidden);
    Input frame = {{1, 1}, model.input.x};
    Forward io = {states, model.sequence(output), states};
    std::vector<CacheLine> workspace = aligned(forward(model.gru, frame, io, {}, nullptr));
    const Index before = allocations;
    for (Index step = 0; step < model.input.schedule.steps; ++step) {
      frame.x.first = model.input.x.at(step, 0);
      io.output.first = model.sequence(output).at(step, 0);
      forward(model.gru, frame, io, {}, workspace.data());
    }
    CHECK(!counts || allocations == before);
    CHECK(output == whole);
  };
  stream(true);
  const std::jthread first(stream, false), second(stream, false);
}

// Five rows are too many for the tiny steps, so `forward` runs the scan.
void test_a_step_plan_gives_the_bits_of_the_scan(const InstructionSet& set, Index hidden) {
  Model model(set, 6, 5, hidden, false);
  CHECK(!StepPlan(model.gru));
  model.freeze();
  Floats whole(model.values()), state(2 * hidden), output(hidden);
  run(forward, model.gru, model.input, Forward{.output = model.sequence(whole)}, Threads{});
  const StepPlan plan(model.gru);
  CHECK(plan);
  for (Index step = 0; step < model.input.schedule.steps; ++step) {
    plan(model.gru, model.input.x.at(step, 0).floats(), state.data(), output.data());
    CHECK(std::equal(output.begin(), output.end(), model.sequence(whole).at(step, 0).floats()));
  }
}

int main() {
  for (const InstructionSet& set : instruction_sets()) {
    for (const bool reset_before : {false, true}) {
      test_any_team_gives_the_same_bits({set, 4, 2, 250, reset_before});  // splits the units
      test_any_team_gives_the_same_bits({set, 9, 40, 30, reset_before});  // splits the rows
    }
    for (const Index hidden : {3, 21, 100})
      test_streams_allocate_nothing_and_equal_one_call(set, hidden);
    for (Index hidden = 1; hidden <= 64; hidden += 3)
      test_a_step_plan_gives_the_bits_of_the_scan(set, hidden);
    std::printf("%s passed\n", set.name);
  }
}
