// A GRU's weights as `Strips`: how they are packed, and multiplied by rows. Live and frozen weights
// differ only in when they are packed.
#pragma once

#include "panel.h"

namespace fastgru::FASTGRU_ISA {

// Packs `width` rows of live or float32 weights, from `first` on. They are at most a vector.
__attribute__((noinline)) inline void pack_strip(const Linear& linear, Index first, Index width,
                                                 bool paired, float* strip) {
  store(strip, linear.bias.data ? load(linear.bias, first, width) : Floats{});
  with_pairs(paired, [&]<bool pairs>() INLINE_LAMBDA {
    pack_columns<pairs>(linear.weight.transposed(), 0, linear.weight.columns(), first, width,
                        strip + kLanes, kLanes);
  });
}

// The same for stored weights of 8 or 16 bits, `together` of which lie side by side in a line.
template <class Value, int together>
void pack_narrow_strip(const StoredMatrix& matrix, Index first, Index width, float* strip) {
  constexpr bool is_int8 = sizeof(Value) == 1;
  Value* const lines = reinterpret_cast<Value*>(strip + (is_int8 ? kStripHeaders : 1) * kLanes);
  __builtin_memset(strip, 0, Strips::vectors(matrix.format, matrix.inputs) * sizeof(Floats));
  Ints sums = {};
  for (Index lane = 0; lane < width; ++lane) {
    const Value* const row =
        static_cast<const Value*>(matrix.values) + (first + lane) * matrix.inputs;
    for (Index k = 0; k < matrix.inputs; ++k) {
      lines[(k / together * kLanes + lane) * together + k % together] = row[k];
      if (is_int8) sums[lane] += row[k];
    }
  }
  if (matrix.bias) store(strip + kStripBias * kLanes, load(matrix.bias + first, width));
  if (!is_int8) return;
  store(strip + kStripScale * kLanes, load(matrix.scale + first, width));
  store(strip + kStripSum * kLanes, (Floats)sums);
}

inline void pack_stored(const StoredMatrix& matrix, float* strip) {
  const auto [values, format, hidden, inputs, bias, scale, gates] = matrix;
  const Linear linear = {dense(const_cast<void*>(values), gates * hidden, inputs),
                         {const_cast<float*>(bias)}};
  for (Index unit = 0; unit < hidden; unit += kLanes)
    for (Index gate = 0; gate < gates; ++gate, strip += Strips::vectors(format, inputs) * kLanes) {
      const Index first = gate * hidden + unit, width = min(kLanes, hidden - unit);
      if (format == Format::float32)
        pack_strip(linear, first, width, false, strip);
      else if (format == Format::int8)
        pack_narrow_strip<std::int8_t, 4>(matrix, first, width, strip);
      else
        pack_narrow_strip<std::uint16_t, 1>(matrix, first, width, strip);
    }
}

FASTGRU_INLINE float* frozen_strip(const Strips& weights, Index inputs, Index number) {
  return (float*)weights.data + number * Strips::vectors(weights.format, inputs) * kLanes;
}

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
