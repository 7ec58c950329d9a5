// How packed weights lie in memory.
#pragma once

#include "views.h"

namespace fastgru {

enum class Format { float32, bfloat16, float16, int8 };  // a Type, or int8
enum StripHeader { kStripBias, kStripScale, kStripSum, kStripHeaders };

// A packed weight matrix: a strip for each vector of units and then each gate. A strip has its
// header, of which floats have only the bias, and then a line for each input. In int8 a line has
// four inputs, and a lane holds one unit's weights for them.
struct Strips {
  const void* data = nullptr;
  Format format = Format::float32;
  bool sparse = false;  // then `data` starts with a SparseStrips

  static FASTGRU_INLINE Index per_lane(Format format) {
    return format == Format::float32 ? 1 : format == Format::int8 ? 4 : 2;
  }
  static FASTGRU_INLINE Index headers(Format format) {
    return format == Format::int8 ? kStripHeaders : 1;
  }
  // The length of one dense strip.
  static FASTGRU_INLINE Index vectors(Format format, Index inputs) {
    return headers(format) + ceil_div(inputs, per_lane(format));
  }
  // The K of a dense float32 product that would take as much time and memory.
  FASTGRU_INLINE Index cost(Index inputs) const;
};

constexpr Index kBlockUnits = 8, kBlockInputs = 4;

// The strips of a pruned matrix leave out the blocks of zeros. The first vector holds these sizes,
// and the strips' headers follow it. Then come, each from the start of a vector:
// - `starts`, as int32: the number of each strip's first block, and at last `blocks`;
// - `lines`: those of the blocks, as in a dense strip;
// - `columns`, as uint16: each block's first input, divided by four.
// A vector of 16 lanes holds two blocks abreast, which count as one but have a column each. Blocks
// of zeros fill the gaps, with the first column that lies past the inputs.
struct SparseStrips {
  std::int32_t hidden, inputs, strips, blocks = 0;

  struct Layout {
    Index starts, lines, columns, end;  // in vectors
  };

  // A strip has a whole number of steps, of four lines each.
  static constexpr FASTGRU_INLINE Index blocks_a_step(Format format) {
    return format == Format::int8 ? 4 : 1;
  }
  FASTGRU_INLINE Layout layout(Format format, Index lanes) const {
    const Index starts = 1 + strips * Strips::headers(format);
    const Index lines = starts + ceil_div(strips + 1, lanes);
    const Index columns = lines + blocks * kBlockInputs / Strips::per_lane(format);
    return {starts, lines, columns,
            columns + ceil_div(blocks * ceil_div(lanes, kBlockUnits), 2 * lanes)};
  }
};

FASTGRU_INLINE Index Strips::cost(Index inputs) const {
  const auto* const sizes = static_cast<const SparseStrips*>(data);
  if (sparse) inputs = 1 + sizes->blocks * kBlockInputs / sizes->strips;
  return ceil_div(inputs, per_lane(format));
}

}  // namespace fastgru
