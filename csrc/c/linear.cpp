// The linear layer of the C interface.
#include <memory>

#include "matrix.h"

using namespace fastgru;
using namespace fastgru::c;

struct fastgru_linear {
  PackedMatrix matrix;
  FrozenLinear layer;
  Index workspace_bytes;  // of the largest call: the core takes a bounded number of rows at a time
};

fastgru_status fastgru_linear_create(const fastgru_linear_spec* spec, fastgru_linear** linear) {
  if (!spec || !linear) return bad("the spec or the result is NULL");
  if (const fastgru_status status = check_sizes(spec->inputs, spec->outputs); status.code)
    return status;
  return allocating([&] {
    auto own = std::make_unique<fastgru_linear>();
    const fastgru_status status = own->matrix.pack(spec->matrix, 1, spec->outputs, spec->inputs);
    if (status.code) return status;
    own->layer = {spec->outputs, spec->inputs, instruction_sets().front(), own->matrix.strips()};
    const Matrix largest = dense(nullptr, FASTGRU_MAX_POSITIONS, spec->inputs);
    own->workspace_bytes = linear_forward(own->layer, largest, nullptr, {}, nullptr);
    *linear = own.release();
    return kOk;
  });
}

void fastgru_linear_destroy(fastgru_linear* linear) { delete linear; }

fastgru_status fastgru_linear_workspace_bytes(const fastgru_linear* linear, size_t* bytes) {
  if (!linear || !bytes) return bad("the layer or the result is NULL");
  *bytes = linear->workspace_bytes + kSlack;
  return kOk;
}

fastgru_status fastgru_linear_run(const fastgru_linear* linear, int64_t positions,
                                  const float* input, float* output, fastgru_workspace workspace) {
  if (!linear) return bad("the layer is NULL");
  if (positions < 0) return bad("positions must not be negative");
  if (positions > FASTGRU_MAX_POSITIONS)
    return too_large("positions is past FASTGRU_MAX_POSITIONS");
  if (positions == 0) return kOk;
  const FrozenLinear& layer = linear->layer;
  const Array arrays[] = {{input, positions * layer.inputs}, {output, positions * layer.outputs}};
  const fastgru_status status = check_memory(arrays, workspace, linear->workspace_bytes);
  if (status.code) return status;
  const Matrix x = dense(const_cast<float*>(input), positions, layer.inputs);
  linear_forward(layer, x, output, {}, on_cache_line(workspace.data));
  return kOk;
}
