// The caller's weight matrices: checked, rounded and packed.
#pragma once

#include <vector>

#include "checks.h"
#include "core/core.h"

namespace fastgru::c {

// Owns the strips of one matrix, for the best instruction set of this processor.
class PackedMatrix {
 public:
  // The matrix has `units` rows for each of its gates. May throw std::bad_alloc.
  fastgru_status pack(const fastgru_matrix& matrix, Index gates, Index units, Index inputs);
  const Strips& strips() const { return strips_; }

 private:
  std::vector<char> memory_;
  Strips strips_;
};

fastgru_status check_sizes(Index inputs, Index units);

}  // namespace fastgru::c
