// Workspaces for callers that have no memory of their own to offer. The kernels never use this.
#pragma once

#include "views.h"

namespace fastgru {

// Uninitialised memory on a cache line, for the life of this object. The process keeps a bounded
// amount between calls, since touching fresh pages can take longer than the kernel that uses them.
class PooledMemory {
 public:
  // Memory that outlives the call takes no spare block that is much larger than it needs.
  explicit PooledMemory(Index bytes, bool outlives_call = false);
  ~PooledMemory();
  PooledMemory(const PooledMemory&) = delete;
  PooledMemory& operator=(const PooledMemory&) = delete;

  void* data() const { return block_.data; }

  struct Block {
    void* data;
    Index bytes;
  };

 private:
  Block block_;
};

// Asks for huge pages behind a large buffer that is about to be written whole.
void prefer_huge_pages(void* data, Index bytes);

}  // namespace fastgru
