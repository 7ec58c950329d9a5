// Compiled once for each instruction set, which FASTGRU_ISA names.
#include "linear_loss.h"
#include "scan_backward.h"

namespace fastgru::FASTGRU_ISA {

extern const Kernels kernels = {scan_forward, scan_backward, loss_forward, loss_backward,
                                linear_loss};

}
