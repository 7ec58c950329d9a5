// Finds a module in what `export_c` wrote.
#include <cstring>

#include "checks.h"

using namespace fastgru::c;

fastgru_status fastgru_find(const fastgru_model* model, const char* name, fastgru_module* module) {
  if (!model || !name || !module) return bad("an argument is NULL");
  if (model->format != 1)
    return {FASTGRU_UNKNOWN_FORMAT, "this release of fastgru reads exported models of format 1"};
  for (std::size_t i = 0; i < model->count; ++i) {
    if (!model->modules || !model->modules[i].name) return bad("a module or its name is NULL");
    if (std::strcmp(model->modules[i].name, name) == 0) return *module = model->modules[i], kOk;
  }
  return {FASTGRU_NOT_FOUND,
          "the model has no such module; freeze(linear=True) adds nn.Linear, but no subclass of it"};
}
