// Tests the C interface with no Python, on drawn and on bad arguments: c_test DRAWS
// Every array has its exact size, so that the sanitizers see any access beyond it.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "fastgru.h"

#define CHECK(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::exit(1)
#define OK(call) CHECK((call).code == FASTGRU_OK)

using Floats = std::vector<float>;

thread_local int64_t allocations, failing_allocation = -1;

void* operator new(std::size_t bytes) {
  if (allocations++ == failing_allocation) throw std::bad_alloc();
  return std::malloc(bytes);
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, std::size_t) noexcept { std::free(data); }

std::mt19937 generator;

int64_t draw(int64_t least, int64_t most) { return least + generator() % (most - least + 1); }
int64_t draw_size(int64_t most) { return draw(1, draw(0, 2) ? most / 8 : most); }

Floats draw_floats(int64_t count, float least, float most) {
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution(least, most)(generator);
  return values;
}

fastgru_matrix draw_matrix(std::deque<Floats>& arrays, int64_t rows, int64_t inputs) {
  const float bound = 1 / std::sqrt(inputs);
  Floats& weights = arrays.emplace_back(draw_floats(rows * inputs, -bound, bound));
  const int64_t kept = draw(0, 3) ? inputs : draw(0, inputs);  // the other columns are pruned
  for (int64_t row = 0; row < rows; ++row)
    std::fill_n(weights.begin() + row * inputs + kept, inputs - kept, 0.0f);
  return {.weight = weights.data(),
          .bias = draw(0, 3) ? arrays.emplace_back(draw_floats(rows, -1, 1)).data() : nullptr,
          .round_to = int(draw(FASTGRU_FLOAT32, FASTGRU_INT8))};
}

// Its address is odd.
struct Workspace : fastgru_workspace {
  std::vector<char> memory;
  explicit Workspace(size_t size) : memory(size + 1) { data = &memory[1], bytes = size; }
};

struct DrawnGru {
  std::deque<Floats> arrays;
  std::vector<fastgru_matrix> matrices;
  fastgru_gru_spec spec = {draw_size(90), draw_size(100), draw(1, 3),  nullptr,
                           !draw(0, 2),   !draw(0, 3),    !draw(0, 3), draw(0, 4) ? 0 : 0.25f};
  int64_t directions = 1 + spec.bidirectional, width = directions * spec.hidden;

  DrawnGru() {
    for (int64_t i = 0; i < spec.layers * directions; ++i)
      for (const int64_t inputs : {i < directions ? spec.inputs : width, spec.hidden})
        matrices.push_back(draw_matrix(arrays, 3 * spec.hidden, inputs));
    spec.matrices = matrices.data();
  }
};

// A stream that is cut into calls gives the bits of one call, in the workspace of the largest.
void test_a_drawn_gru() {
  DrawnGru drawn;
  const fastgru_gru_spec& spec = drawn.spec;
  fastgru_gru* gru;
  OK(fastgru_gru_create(&spec, &gru));
  drawn.arrays.clear();  // the GRU has its own copy

  const int64_t rows = draw(0, 1) ? 1 : draw_size(80), steps = draw_size(8 + 300 / rows);
  const int64_t positions = steps * rows, width = drawn.width;
  const bool per_unit = draw(0, 1), is_causal = !spec.bidirectional;
  const int64_t factors = per_unit ? spec.hidden : 1;
  const Floats x = draw_floats(positions * spec.inputs, -2, 2);
  const Floats factor = draw_floats(positions * factors, 0, 1);
  const auto reset = std::make_unique<bool[]>(positions);
  reset[draw(0, positions - 1)] = true;
  const bool resets = is_causal && !draw(0, 3), decays = is_causal && !draw(0, 3);
  const bool holds = !spec.zoneout && !draw(0, 3);
  const Floats first_state = draw_floats(spec.layers * rows * width, -1, 1);
  size_t bytes, fewer_bytes;
  OK(fastgru_gru_workspace_bytes(gru, steps, rows, &bytes));
  OK(fastgru_gru_workspace_bytes(gru, draw(0, steps), draw(0, rows), &fewer_bytes));
  CHECK(fewer_bytes <= bytes);

  const auto run = [&](int64_t steps_a_call) {
    Floats state = first_state, output(positions * width, NAN);
    const Workspace workspace(bytes);
    const int64_t before = allocations;
    for (int64_t step = 0; step < steps; step += steps_a_call) {
      const int64_t at = step * rows;
      const float* const own = &factor[at * factors];
      const fastgru_per_step per_step = {resets ? &reset[at] : nullptr, decays ? own : nullptr,
                                         holds ? own : nullptr, per_unit, per_unit};
      OK(fastgru_gru_run(gru, std::min(steps_a_call, steps - step), rows, &x[at * spec.inputs],
                         state.data(), &output[at * width],
                         resets || decays || holds ? &per_step : nullptr, workspace));
    }
    CHECK(allocations == before);
    return std::pair(output, state);
  };
  const auto whole = run(steps);  // a NaN that stayed in the output would equal nothing
  const int64_t cut = is_causal ? draw(1, steps) : steps;
  std::thread other([&] { CHECK(run(cut) == whole); });
  CHECK(run(is_causal ? 1 : steps) == whole);
  other.join();
  fastgru_gru_destroy(gru);
}

void test_a_drawn_linear_layer() {
  std::deque<Floats> arrays;
  const int64_t inputs = draw_size(200), outputs = draw_size(200), positions = draw_size(300);
  const fastgru_linear_spec spec = {inputs, outputs, draw_matrix(arrays, outputs, inputs)};
  fastgru_linear* linear;
  size_t bytes;
  OK(fastgru_linear_create(&spec, &linear));
  OK(fastgru_linear_workspace_bytes(linear, &bytes));
  const Workspace workspace(bytes);
  const Floats x = draw_floats(positions * inputs, -1, 1);
  Floats whole(positions * outputs), last(outputs);
  const float* const last_x = &x[x.size() - inputs];
  const int64_t before = allocations;
  OK(fastgru_linear_run(linear, positions, x.data(), whole.data(), workspace));
  OK(fastgru_linear_run(linear, 1, last_x, last.data(), workspace));
  CHECK(allocations == before);
  CHECK(std::equal(last.begin(), last.end(), whole.end() - outputs));
  for (int64_t unit = 0; unit < outputs; ++unit) {
    const float* const weights = static_cast<const float*>(spec.matrix.weight) + unit * inputs;
    double sum = spec.matrix.bias ? spec.matrix.bias[unit] : 0;
    for (int64_t i = 0; i < inputs; ++i) sum += double(weights[i]) * last_x[i];
    CHECK(std::abs(last[unit] - sum) < (spec.matrix.round_to ? 2e-2 : 1e-5));
  }
  fastgru_linear_destroy(linear);
}

bool is(fastgru_status status, int code, const char* words) {
  return status.code == code && std::strstr(status.message, words);
}
#define BAD(call, words) CHECK(is(call, FASTGRU_BAD_ARGUMENT, words))
#define TOO_LARGE(call, words) CHECK(is(call, FASTGRU_TOO_LARGE, words))

const float kOnes[3] = {1, 1, 1};
const fastgru_matrix kMatrices[4] = {{kOnes}, {kOnes}, {kOnes}, {kOnes}};

void test_bad_specs() {
  fastgru_gru* gru = nullptr;
  fastgru_linear* linear = nullptr;
  const auto of_gru = [&](fastgru_gru_spec spec) { return fastgru_gru_create(&spec, &gru); };
  const auto of_linear = [&](fastgru_linear_spec spec) {
    return fastgru_linear_create(&spec, &linear);
  };
  BAD(fastgru_gru_create(nullptr, &gru), "NULL");
  BAD(fastgru_linear_create(nullptr, &linear), "NULL");
  BAD(of_gru({1, 1, 1}), "NULL");
  for (const int64_t size : {int64_t{0}, int64_t{-1}, INT64_MIN, INT64_MAX, int64_t{1048577}})
    for (const fastgru_status status :
         {of_gru({size, 1, 1, kMatrices}), of_gru({1, size, 1, kMatrices}),
          of_gru({1, 1, size, kMatrices}), of_linear({size, 1, {kOnes}}),
          of_linear({1, size, {kOnes}})})
      CHECK(size > 0 ? is(status, FASTGRU_TOO_LARGE, "FASTGRU_MAX")
                     : is(status, FASTGRU_BAD_ARGUMENT, "at least one"));
  for (const float zoneout : {-0.1f, 1.1f, NAN})
    BAD(of_gru({1, 1, 1, kMatrices, false, false, false, zoneout}), "zoneout");

  const int8_t bytes[3] = {0, 0, -128}, zeros[3] = {};
  const uint16_t halves[3] = {0, 0, 0x7f80};
  const float negative[3] = {1, 1, -1}, infinite[3] = {1, 1, INFINITY}, large[3] = {1, 1, 65520};
  const std::pair<fastgru_matrix, const char*> damaged[] = {
      {{}, "NULL"},
      {{.weight = kOnes, .dtype = 4}, "dtype"},
      {{.weight = kOnes, .round_to = -1}, "dtype"},
      {{.weight = kOnes, .scale = kOnes}, "scales"},
      {{.weight = zeros, .dtype = FASTGRU_INT8}, "scales"},
      {{bytes, nullptr, kOnes, FASTGRU_INT8}, "-127"},
      {{zeros, nullptr, negative, FASTGRU_INT8}, "not negative"},
      {{zeros, nullptr, infinite, FASTGRU_INT8}, "finite"},
      {{.weight = halves, .dtype = FASTGRU_BFLOAT16}, "finite"},
      {{.weight = halves, .dtype = FASTGRU_FLOAT16}, "finite"},
      {{.weight = halves, .dtype = FASTGRU_FLOAT16, .round_to = FASTGRU_INT8}, "only float32"},
      {{.weight = infinite, .round_to = FASTGRU_INT8}, "only finite"},
      {{.weight = large, .round_to = FASTGRU_FLOAT16}, "finite in 16 bits"}};
  for (const auto& [matrix, words] : damaged) {
    const fastgru_matrix pair[] = {{kOnes}, matrix};
    BAD(of_gru({1, 1, 1, pair}), words);
    BAD(of_linear({1, 3, matrix}), words);
  }
  TOO_LARGE(of_linear({131072, 1, {.weight = kOnes, .round_to = FASTGRU_INT8}}), "INT8_INPUTS");
  CHECK(!gru && !linear);
  fastgru_gru_destroy(gru), fastgru_linear_destroy(linear);
}

void test_bad_calls() {
  const fastgru_gru_spec spec = {1, 1, 1, kMatrices, /*bidirectional=*/true, false, false, 0.5f};
  const fastgru_linear_spec linear_spec = {1, 2, {kOnes}};
  fastgru_gru* gru;
  fastgru_linear* linear;
  OK(fastgru_gru_create(&spec, &gru));
  OK(fastgru_linear_create(&linear_spec, &linear));
  const Workspace enough(1 << 16);
  Floats memory(10, 7);
  float *const x = &memory[0], *const h = x + 2, *const y = h + 2;
  size_t bytes;

  for (const int64_t steps : {1, 2}) {
    for (const fastgru_workspace workspace :
         {fastgru_workspace{nullptr, 1 << 16}, {enough.data, 8}, {enough.data, 0}}) {
      BAD(fastgru_gru_run(gru, steps, 1, x, h, y, nullptr, workspace), "workspace");
      BAD(fastgru_linear_run(linear, steps, x, y, workspace), "workspace");
    }
    float* const inside = reinterpret_cast<float*>(static_cast<char*>(enough.data) + 3);
    for (float* const output : {x, h + 1, inside})
      BAD(fastgru_gru_run(gru, steps, 1, x, h, output, nullptr, enough), "overlap");
    BAD(fastgru_linear_run(linear, steps, y + 1, y, enough), "overlap");
  }
  BAD(fastgru_gru_run(nullptr, 1, 1, x, h, y, nullptr, enough), "NULL");
  BAD(fastgru_gru_run(gru, 1, 1, nullptr, h, y, nullptr, enough), "NULL");
  BAD(fastgru_gru_run(gru, 1, 1, x, nullptr, y, nullptr, enough), "NULL");
  BAD(fastgru_gru_run(gru, 1, 1, x, h, nullptr, nullptr, enough), "NULL");
  BAD(fastgru_gru_workspace_bytes(gru, 1, 1, nullptr), "NULL");
  BAD(fastgru_linear_run(nullptr, 1, x, y, enough), "NULL");
  BAD(fastgru_linear_run(linear, 1, x, nullptr, enough), "NULL");
  BAD(fastgru_linear_workspace_bytes(nullptr, &bytes), "NULL");
  BAD(fastgru_linear_run(linear, -1, x, y, enough), "negative");
  TOO_LARGE(fastgru_linear_run(linear, INT64_MAX, x, y, enough), "FASTGRU_MAX");
  const int64_t shapes[][2] = {{-1, 1},    {1, INT64_MIN},     {INT64_MAX, 2},
                               {1, 65537}, {1 << 15, 1 << 16}, {INT64_MAX, INT64_MAX}};
  for (const auto [steps, rows] : shapes) {
    const int code = std::min(steps, rows) < 0 ? FASTGRU_BAD_ARGUMENT : FASTGRU_TOO_LARGE;
    CHECK(fastgru_gru_run(gru, steps, rows, x, h, y, nullptr, enough).code == code);
    CHECK(fastgru_gru_workspace_bytes(gru, steps, rows, &bytes).code == code);
  }
  const bool reset = true;
  for (const fastgru_per_step per_step : {fastgru_per_step{.reset = &reset}, {.decay = kOnes}})
    BAD(fastgru_gru_run(gru, 1, 1, x, h, y, &per_step, enough), "bidirectional");
  const fastgru_per_step held = {.hold = kOnes};
  BAD(fastgru_gru_run(gru, 1, 1, x, h, y, &held, enough), "zoneout");
  OK(fastgru_gru_run(gru, 0, 1, x, h, y, nullptr, enough));
  OK(fastgru_linear_run(linear, 0, x, y, enough));
  CHECK(memory == Floats(10, 7));

  OK(fastgru_gru_workspace_bytes(gru, FASTGRU_MAX_POSITIONS, 1, &bytes));
  OK(fastgru_gru_run(gru, 2, 1, x, h, y, nullptr, enough));  // arrays may touch
  fastgru_gru_destroy(gru), fastgru_linear_destroy(linear);
}

void test_each_allocation_may_fail() {
  const DrawnGru drawn;
  fastgru_gru* gru = nullptr;
  int64_t failures = 0;
  for (;; ++failures) {
    failing_allocation = allocations + failures;
    const fastgru_status status = fastgru_gru_create(&drawn.spec, &gru);
    if (status.code == FASTGRU_OK) break;
    CHECK(is(status, FASTGRU_OUT_OF_MEMORY, "memory") && !gru);
  }
  failing_allocation = -1;
  CHECK(failures > 0);
  fastgru_gru_destroy(gru);
}

void test_finding_a_module() {
  const fastgru_module modules[] = {{"head"}};
  const fastgru_model model = {1, 1, modules}, newer = {2, 1, modules}, empty = {1, 1, nullptr};
  fastgru_module found;
  CHECK(is(fastgru_find(&model, "hea", &found), FASTGRU_NOT_FOUND, "no such module"));
  CHECK(is(fastgru_find(&newer, "head", &found), FASTGRU_UNKNOWN_FORMAT, "format 1"));
  BAD(fastgru_find(&empty, "head", &found), "NULL");
  BAD(fastgru_find(&model, nullptr, &found), "NULL");
}

int main(int, char** arguments) {
  test_each_allocation_may_fail();
  test_bad_specs();
  test_bad_calls();
  test_finding_a_module();
  for (int draws = std::atoi(arguments[1]); draws > 0; --draws)
    test_a_drawn_gru(), test_a_drawn_linear_layer();
  std::puts("passed");
}
