// What the functions of the C interface share: statuses, and the checks of the caller's memory.
#pragma once

#include <new>

#include "core/views.h"
#include "fastgru.h"

namespace fastgru::c {

constexpr fastgru_status kOk = {FASTGRU_OK, "no error"};

constexpr fastgru_status bad(const char* message) { return {FASTGRU_BAD_ARGUMENT, message}; }
constexpr fastgru_status too_large(const char* message) { return {FASTGRU_TOO_LARGE, message}; }

// Returns what `body` does. Running out of memory is the only exception that creating can throw.
template <class Body>
fastgru_status allocating(const Body& body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return {FASTGRU_OUT_OF_MEMORY, "there is not enough memory for the weights"};
  }
}

// The core wants memory on a cache line, so a buffer has this many bytes to spare.
constexpr Index kSlack = 63;

inline void* on_cache_line(void* data) {
  return static_cast<char*>(data) + (-reinterpret_cast<std::uintptr_t>(data) & kSlack);
}

struct Array {
  const void* data;
  Index floats;

  bool overlaps(const void* other, std::size_t bytes) const {
    const auto own = reinterpret_cast<std::uintptr_t>(data),
               others = reinterpret_cast<std::uintptr_t>(other);
    return own - others < bytes || others - own < floats * sizeof(float);
  }
};

// Checks the arrays of a call, and that its workspace has the bytes that the core asked for.
template <int count>
FASTGRU_INLINE fastgru_status check_memory(const Array (&arrays)[count],
                                           fastgru_workspace workspace, Index needed) {
  if (!workspace.data || workspace.bytes < std::uint64_t(needed + kSlack))
    return bad("the workspace is NULL, or too small for this call");
  bool overlap = false;
#pragma GCC unroll 4
  for (int i = 0; i < count; ++i) {
    if (!arrays[i].data) return bad("the input, the output or the state is NULL");
    overlap |= arrays[i].overlaps(workspace.data, needed + kSlack);
    for (int j = 0; j < i; ++j)
      overlap |= arrays[i].overlaps(arrays[j].data, arrays[j].floats * sizeof(float));
  }
  return overlap ? bad("the input, the output, the state and the workspace must not overlap") : kOk;
}

}  // namespace fastgru::c
