// Multiplies rows by the strips of a pruned matrix, which `SparseStrips` describes.
#pragma once

#include "strips.h"

namespace fastgru::FASTGRU_ISA {

constexpr int kBlocksAbreast = kLanes > kBlockUnits ? 2 : 1;

// Each strip reads other inputs, so a tile is one strip wide. It keeps a partial sum for each of a
// step's four lines, so that no multiply waits for another.
template <class Dots, int rows>
__attribute__((noinline)) void multiply_blocks(const Strips& weights, const StripProduct& p,
                                               Index strips, Index first_row) {
  constexpr int kParts = 4, kBlocks = SparseStrips::blocks_a_step(Dots::kFormat);
  constexpr int kLines = kParts / kBlocks;  // of a block
  const float* const data = static_cast<const float*>(weights.data);
  const auto layout = static_cast<const SparseStrips*>(weights.data)->layout(Dots::kFormat, kLanes);
  const auto* const starts = reinterpret_cast<const std::int32_t*>(data + layout.starts * kLanes);
  const auto* const columns =
      reinterpret_cast<const std::uint16_t*>(data + layout.columns * kLanes);
  const float *const lines = data + layout.lines * kLanes, *a[rows];
  const Index stride = p.out_stride;
  UNROLLED_FOR (int i = 0; i < rows; ++i) a[i] = p.rows[first_row + i];

  for (const Strip *strip = p.strips, *const last = strip + strips; strip < last; ++strip) {
    const Index number = std::size_t(strip->data - data - kLanes) / (Dots::kHeaders * kLanes);
    typename Dots::Sums sums[rows][kParts] = {};
    for (Index at = starts[number], end = starts[number + 1]; at < end; at += kBlocks)
      UNROLLED_FOR (int part = 0; part < kParts; ++part) {
        const std::uint16_t* const column = columns + (at + part / kLines) * kBlocksAbreast;
        const auto w = Dots::weights(lines, (at * kLines + part) * kLanes);
        const auto input = [part](const float* row, Index block) INLINE_LAMBDA {
          return Dots::input(row, block * kLines + part % kLines);
        };
        UNROLLED_FOR (int i = 0; i < rows; ++i) {
          auto x = input(a[i], column[0]);
          if constexpr (kBlocksAbreast > 1)
            x = first_lanes(kBlockUnits) ? x : input(a[i], column[1]);
          sums[i][part] = Dots::add(sums[i][part], x, w);
        }
      }
    float* const out = strip->out + first_row * stride;
    UNROLLED_FOR (int i = 0; i < rows; ++i) {
      const auto total = (sums[i][0] + sums[i][1]) + (sums[i][2] + sums[i][3]);
      Floats results = Dots::finish(total, strip->data, a[i]);
      if (Dots::kFormat != Format::int8) results += a[i][-1];
      store(out + i * stride, results);
    }
  }
}

// Copies a row, with zeros for a block past its end. Before it goes NaN if it has one, and else 0.
// The product adds that to every sum, since zeros that were not skipped would spread the NaN too.
__attribute__((noinline)) inline void pad_for_sparse(const float* row, Index depth, float* target) {
  Floats nans = {};
  store(target + round_up(depth, kBlockInputs), Floats{});
  for_vectors(depth, [&](Index k, Index count) INLINE_LAMBDA {
    const Floats values = load(row + k, count);
    store(target + k, values);
    nans = (Floats)((Ints)nans | (values != values));  // all ones are a NaN
  });
  target[-1] = fold(nans, [](Floats a, Floats b) INLINE_LAMBDA { return a + b; });
}

}  // namespace fastgru::FASTGRU_ISA
