// Compiled once for each instruction set, which FASTGRU_ISA names.
#include "layer_backward.h"
#include "linear.h"
#include "linear_loss.h"
#include "tiny_forward.h"

namespace fastgru::FASTGRU_ISA {

extern const Kernels kernels = {kLanes,         linear_forward, layer_forward,
                                tiny_kernel,
#ifndef FASTGRU_INFERENCE_ONLY
                                layer_backward, loss_forward,   loss_backward,
                                linear_loss
#endif
};

}  // namespace fastgru::FASTGRU_ISA
