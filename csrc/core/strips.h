// A GRU's weights as `Strips`: how live ones are packed, and how dense ones are multiplied by rows.
#pragma once

#include "panel.h"

namespace fastgru::FASTGRU_ISA {

// Packs `width` rows of live weights, from `first` on. They are at most a vector.
__attribute__((noinline)) inline void pack_strip(const Linear& linear, Index first, Index width,
                                                 bool paired, float* strip) {
  store(strip, linear.bias.data ? load(linear.bias, first, width) : Floats{});
  with_pairs(paired, [&]<bool pairs>() INLINE_LAMBDA {
    pack_columns<pairs>(linear.weight.transposed(), 0, linear.weight.columns(), first, width,
                        strip + kLanes, kLanes);
  });
}

// Where the strips of a matrix start, by their number.
struct StripPlaces {
  float* first;
  Index stride;

  static FASTGRU_INLINE StripPlaces of(const Strips& weights, Index inputs) {
    if (weights.sparse)
      return {(float*)weights.data + kLanes, Strips::headers(weights.format) * kLanes};
    return {(float*)weights.data, Strips::vectors(weights.format, inputs) * kLanes};
  }
  FASTGRU_INLINE float* operator[](Index number) const { return first + number * stride; }
};

// A strip, where its sums go, and which rows of the weight matrix it holds.
struct Strip {
  float *data, *out;
  Index first, width;
};

// Some rows times a few strips. Each sum is stored as a whole vector, in the order of the strips
// and then of the rows.
struct StripProduct {
  const float* const* rows;
  Index inputs, out_stride;
  const Strip* strips;
};

template <class Dots, int rows, int strips, int parts>
__attribute__((noinline)) void multiply_strips(const StripProduct& p, Index first, Index tiles) {
  const float *a[rows], *b[strips];
  UNROLLED_FOR (int s = 0; s < strips; ++s) b[s] = p.strips[s].data + Dots::kHeaders * kLanes;
  for (; tiles > 0; --tiles, first += rows) {
    typename Dots::Sums sums[rows][strips];
    UNROLLED_FOR (int i = 0; i < rows; ++i) a[i] = p.rows[first + i];
    multiply_tile<Dots, parts>(sums, a, 1, b, kLanes, Dots::steps(p.inputs));
    const Index stride = p.out_stride;
    UNROLLED_FOR (int s = 0; s < strips; ++s) {
      float* const out = p.strips[s].out + first * stride;
      Floats results[rows];
      UNROLLED_FOR (int i = 0; i < rows; ++i)
        results[i] = Dots::finish(sums[i][s], b[s] - Dots::kHeaders * kLanes, a[i]);
      UNROLLED_FOR (int i = 0; i < rows; ++i) store(out + i * stride, results[i]);
    }
  }
}

// The same for one strip of live weights that are not packed. It takes as many dot products at a
// time as there are lanes, so that one reduction finishes them all.
template <Type type, int rows>
__attribute__((noinline)) void multiply_unpacked(const StripProduct& p, const Linear& linear,
                                                 Index first_row) {
  constexpr int together = kLanes / rows;
  const auto [data, out, first, width] = *p.strips;
  const float* const* const inputs = p.rows + first_row;
  const Index depth = p.inputs, step = linear.weight.rows.step, last = width - 1;
  const Line corner = {linear.weight.row(first).data, type, {depth, 1}};
  float results[rows][kLanes];
  for (int unit = 0; unit < kLanes; unit += together) {
    Floats sums[kLanes] = {};
    Index offsets[together];  // a panel's missing units repeat its last
    UNROLLED_FOR (int u = 0; u < together; ++u) offsets[u] = min(unit + u, last) * step;
    const auto advance = [&](Index k, Index count) INLINE_LAMBDA {
      Floats x[rows];
      UNROLLED_FOR (int i = 0; i < rows; ++i) x[i] = load(inputs[i] + k, count);
      UNROLLED_FOR (int u = 0; u < together; ++u) {
        const Floats w = load(corner.from(offsets[u]), k, count);
        UNROLLED_FOR (int i = 0; i < rows; ++i) sums[i * together + u] += x[i] * w;
      }
    };
    Index k = 0;
    for (; k + kLanes <= depth; k += kLanes) advance(k, kLanes);
    if (k < depth) advance(k, depth - k);
    const Floats totals = sum_each(sums);
    UNROLLED_FOR (int i = 0; i < rows; ++i)
      __builtin_memcpy(results[i] + unit, reinterpret_cast<const float*>(&totals) + i * together,
                       sizeof(float) * together);
  }
  const Floats bias = linear.bias.data ? load(linear.bias, first, width) : Floats{};
  UNROLLED_FOR (int i = 0; i < rows; ++i)
    store(out + (first_row + i) * p.out_stride, bias + load(results[i]));
}

}  // namespace fastgru::FASTGRU_ISA
