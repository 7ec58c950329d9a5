// The GRU of the C interface.
#include <memory>

#include "matrix.h"

using namespace fastgru;
using namespace fastgru::c;

struct fastgru_gru {
  Gru gru;
  float zoneout;
  StepPlan one_step;
  Index one_step_bytes;  // the workspace of one step of one row, which is too short to measure anew
  std::vector<PackedMatrix> matrices;
  std::vector<Weights> weights;
};

namespace {

constexpr Index kMostPlannedSteps = 8;  // more repay describing the call to `forward`

// Dense floats as (outer, rows, width). The core does not write to its input.
FASTGRU_INLINE Lines lines(const float* data, Index rows, Index width) {
  return {{const_cast<float*>(data), Type::float32, {width, 1}}, rows * width, width};
}

// `decay` or `hold`. All layers read the same lines.
Lines factor(const float* data, bool per_unit, Index rows, Index hidden) {
  Lines result = lines(data, rows, per_unit ? hidden : 1);
  result.first.axis = {hidden, per_unit};
  return result;
}

// Given no workspace, this only returns the bytes that the call needs, and reads no array.
Index run(const fastgru_gru& own, Index steps, Index rows, const float* x, float* state,
          float* output, const fastgru_per_step* per_step, void* workspace) {
  const Index hidden = own.gru.hidden, width = own.gru.directions * hidden;
  Input input = {{steps, rows}, lines(x, rows, own.gru.features)};
  if (per_step) {
    input.schedule.resets = per_step->reset;
    input.decay = factor(per_step->decay, per_step->decay_per_unit, rows, hidden);
    input.hold[0] = input.hold[1] = factor(per_step->hold, per_step->hold_per_unit, rows, hidden);
  }
  if (own.zoneout)  // one value serves every step and row
    input.hold[0] = input.hold[1] = {factor(&own.zoneout, false, rows, hidden).first};
  Lines states = lines(state, rows, hidden);
  states.layer_step = rows * width;
  return forward(own.gru, input, {states, lines(output, rows, width), states}, {}, workspace);
}

Index bytes_of(const fastgru_gru& own, Index steps, Index rows, const fastgru_per_step* per_step) {
  float unread[1] = {};
  return run(own, steps, rows, unread, unread, unread, per_step, nullptr);
}

// The workspace of a call with any of the per-step arrays, or none.
Index most_bytes(const fastgru_gru& own, Index steps, Index rows) {
  const float value = 0;
  const bool reset = false;
  const fastgru_per_step all = {&reset, own.gru.directions == 1 ? &value : nullptr, &value};
  return max(bytes_of(own, steps, rows, nullptr), bytes_of(own, steps, rows, &all));
}

FASTGRU_INLINE fastgru_status check_shape(const fastgru_gru* gru, Index steps, Index rows) {
  if (!gru) return bad("the GRU is NULL");
  if (min(steps, rows) < 0) return bad("steps and rows must not be negative");
  if (rows > FASTGRU_MAX_ROWS) return too_large("there are more rows than FASTGRU_MAX_ROWS");
  if (steps > FASTGRU_MAX_POSITIONS || steps * rows > FASTGRU_MAX_POSITIONS)
    return too_large("steps times rows is past FASTGRU_MAX_POSITIONS");
  return kOk;
}

fastgru_status create(const fastgru_gru_spec& spec, fastgru_gru** result) {
  const Index directions = spec.bidirectional ? 2 : 1, count = spec.layers * directions;
  auto own = std::make_unique<fastgru_gru>();
  own->matrices.resize(2 * count);
  own->weights.resize(count);
  for (Index i = 0; i < 2 * count; ++i) {
    const bool of_state = i % 2, is_first_layer = i / 2 < directions;
    const Index inputs = of_state         ? spec.hidden
                         : is_first_layer ? spec.inputs
                                          : directions * spec.hidden;
    const fastgru_status status = own->matrices[i].pack(spec.matrices[i], 3, spec.hidden, inputs);
    if (status.code) return status;
    Weights& weights = own->weights[i / 2];
    (of_state ? weights.hidden : weights.input).frozen = own->matrices[i].strips();
  }
  own->gru = {.layers = spec.layers,
              .directions = directions,
              .features = spec.inputs,
              .hidden = spec.hidden,
              .reset_before = spec.reset_before,
              .relu = spec.relu,
              .set = instruction_sets().front(),
              .weights = own->weights.data()};
  own->zoneout = spec.zoneout;
  if (!spec.zoneout) own->one_step = StepPlan(own->gru);
  own->one_step_bytes = most_bytes(*own, 1, 1);
  *result = own.release();
  return kOk;
}

}  // namespace

fastgru_status fastgru_gru_create(const fastgru_gru_spec* spec, fastgru_gru** gru) {
  if (!spec || !spec->matrices || !gru) return bad("the spec, its matrices or the result is NULL");
  if (const fastgru_status status = check_sizes(spec->inputs, spec->hidden); status.code)
    return status;
  if (spec->layers < 1) return bad("there must be at least one layer");
  if (spec->layers > FASTGRU_MAX_LAYERS) return too_large("layers is past FASTGRU_MAX_LAYERS");
  if (!(spec->zoneout >= 0 && spec->zoneout <= 1)) return bad("zoneout must lie between 0 and 1");
  return allocating([&] { return create(*spec, gru); });
}

void fastgru_gru_destroy(fastgru_gru* gru) { delete gru; }

fastgru_status fastgru_gru_workspace_bytes(const fastgru_gru* gru, int64_t steps, int64_t rows,
                                           size_t* bytes) {
  if (const fastgru_status status = check_shape(gru, steps, rows); status.code) return status;
  if (!bytes) return bad("the result is NULL");
  // Fewer steps never need more, but fewer rows may: they are cut into other slices.
  Index most = gru->one_step_bytes;
  for (Index count = 1; count <= rows && steps; ++count)
    most = max(most, most_bytes(*gru, steps, count));
  *bytes = most + kSlack;
  return kOk;
}

fastgru_status fastgru_gru_run(const fastgru_gru* own, int64_t steps, int64_t rows,
                               const float* input, float* state, float* output,
                               const fastgru_per_step* per_step, fastgru_workspace workspace) {
  if (const fastgru_status status = check_shape(own, steps, rows); status.code) return status;
  const Gru& gru = own->gru;
  if (per_step && gru.directions == 2 && (per_step->reset || per_step->decay))
    return bad("a bidirectional GRU takes neither reset nor decay");
  if (per_step && per_step->hold && own->zoneout)
    return bad("for hold with zoneout, set zoneout to 0 and pass zoneout + (1 - zoneout) * hold");
  const Index positions = steps * rows, width = gru.directions * gru.hidden;
  if (positions == 0) return kOk;

  const Array arrays[] = {{input, positions * gru.features},
                          {state, gru.layers * rows * width},
                          {output, positions * width}};
  const bool planned = own->one_step && !per_step && rows == 1 && steps <= kMostPlannedSteps;
  const Index needed =
      planned || positions == 1 ? own->one_step_bytes : bytes_of(*own, steps, rows, per_step);
  if (const fastgru_status status = check_memory(arrays, workspace, needed); status.code)
    return status;
  if (planned)
    for (Index step = 0; step < steps; ++step)
      own->one_step(gru, input + step * gru.features, state, output + step * width);
  else
    run(*own, steps, rows, input, state, output, per_step, on_cache_line(workspace.data));
  return kOk;
}
