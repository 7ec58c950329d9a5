// What a program needs around the core when there is no PyTorch: threads and memory.
#pragma once

#include <thread>
#include <vector>

#include "core/core.h"

using namespace fastgru;

// A pool that grants at most `most` threads.
template <Index most>
std::int32_t pool_of(Index, Index end, Index, void (*run)(Index, Index, void*), void* context) {
  const Index count = min(most, end);
  std::vector<std::jthread> threads;
  for (Index i = 0; i < count; ++i)
    threads.emplace_back(run, end * i / count, end * (i + 1) / count, context);
  return 0;
}

struct alignas(64) CacheLine {
  char bytes[64];
};

inline std::vector<CacheLine> aligned(Index bytes) {
  return std::vector<CacheLine>(ceil_div(bytes, sizeof(CacheLine)));
}

// Calls a function of the core with the workspace that it asks for.
template <class Function, class... Arguments>
void run(Function function, const Arguments&... arguments) {
  function(arguments..., aligned(function(arguments..., nullptr)).data());
}

// Dense floats as (outer, batch, width), with `outer` steps or directions to a layer.
inline Lines lines(float* data, Index outer, Index batch, Index width) {
  return {dense(data, 1, width).first, batch * width, width, nullptr, outer * batch * width};
}
