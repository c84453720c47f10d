#pragma once

#include <vector>

#include "kernel_set.h"

namespace leadout {

// The kernel sets that this processor can run, fastest first.
std::vector<const KernelSet*> usable_kernel_sets();

}  // namespace leadout
