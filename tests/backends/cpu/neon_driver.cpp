// Runs the core under an emulator. The arguments are steps, batch, features, hidden and threads;
// tensors come on stdin and leave on stdout. It trains a bidirectional layer under a loss. Given
// the `Format` of each of two frozen matrices too, it runs those instead.
#include <cstdio>
#include <cstdlib>
#include <deque>

#include "core_support.h"

std::deque<std::vector<float>> inputs, results;

float* read_bytes(Index bytes) {
  float* const data = inputs.emplace_back(ceil_div(bytes, 4)).data();
  if (Index(std::fread(data, 1, bytes, stdin)) != bytes) std::abort();
  return data;
}
float* given(Index count) { return read_bytes(4 * count); }
float* result(Index count) { return results.emplace_back(count).data(); }

void train(Gru gru, Input input, Threads threads) {
  const Index steps = input.schedule.steps, batch = input.schedule.batch;
  const Index rows = steps * batch, gates = 3 * gru.hidden, width = 2 * gru.hidden;
  const auto weights = [&](float* (*take)(Index)) {
    Weights own = {{dense(take(gates * gru.features), gates, gru.features)},
                   {dense(take(gates * gru.hidden), gates, gru.hidden)}};
    own.input.bias = {take(gates)};
    own.hidden.bias = {take(gates)};
    return own;
  };
  const Weights values[] = {weights(given), weights(given)};
  gru.directions = 2;
  gru.weights = values;
  std::vector<float> saved(saved_floats(gru, input)), statistics(kStatistics * rows);
  input.saved = saved.data();
  float *const output = result(rows * width), *const h_n = result(batch * width);
  run(forward, gru, input,
      Forward{{}, lines(output, steps, batch, width), lines(h_n, 2, batch, gru.hidden)}, threads);

  // The output serves as logits, and class 0 as every target.
  std::vector<Index> classes(rows, 0), table(rows);
  const Labels labels = {.rows = rows,
                         .steps = 1,
                         .classes = classes.data(),
                         .smoothing = 0.1f,
                         .reduction = Reduction::sum};
  const Loss loss = {dense(output, rows, width), {labels, width, table.data()}, statistics.data()};
  float one = 1, *const grad = result(rows * width);
  loss_forward(gru.set, loss, result(1), threads);
  loss_backward(gru.set, loss, {&one}, dense(grad, rows, width), threads);

  const Lines grad_x = lines(result(rows * gru.features), steps, batch, gru.features);
  const Weights grads[] = {weights(result), weights(result)};
  run(backward, gru, input, Backward{lines(grad, steps, batch, width), {}, grad_x, {}, grads},
      threads);
}

void step_frozen(Gru gru, const Input& input, Format of_input, Format of_state, Threads threads) {
  const Index batch = input.schedule.batch, gates = 3 * gru.hidden;
  const Lines h0 = lines(given(batch * gru.hidden), 1, batch, gru.hidden);
  const auto frozen = [&](Format format, Index columns) {
    const StoredMatrix matrix = {read_bytes(gates * columns * 4 / Strips::per_lane(format)),
                                 format,
                                 gru.hidden,
                                 columns,
                                 given(gates),
                                 format == Format::int8 ? given(gates) : nullptr};
    float* const memory = inputs.emplace_back(packed_bytes(gru.set, matrix) / 4).data();
    return Linear{.frozen = pack(gru.set, matrix, memory)};
  };
  const Weights weights = {frozen(of_input, gru.features), frozen(of_state, gru.hidden)};
  gru.weights = &weights;
  const Lines output = lines(result(batch * gru.hidden), 1, batch, gru.hidden);
  run(forward, gru, input, Forward{h0, output}, threads);
}

int main(int count, char** arguments) {
  const auto number = [&](int index) { return std::atoi(arguments[index]); };
  const Index steps = number(1), batch = number(2), features = number(3);
  const Gru gru = {.features = features, .hidden = number(4), .set = instruction_sets().front()};
  const Threads threads = {number(5), pool_of<64>, true};
  const Input input = {{steps, batch},
                       lines(given(steps * batch * features), steps, batch, features)};
  if (count > 6)
    step_frozen(gru, input, Format(number(6)), Format(number(7)), threads);
  else
    train(gru, input, threads);
  for (const std::vector<float>& values : results)
    std::fwrite(values.data(), 4, values.size(), stdout);
  std::fprintf(stderr, "%s, int8 dots: %d", gru.set.name, gru.set.int8_dots);
}
