// The general product's operands, packed as panels, and some rows times one panel.
#pragma once

#include "tile.h"

namespace fastgru::FASTGRU_ISA {

constexpr int kPanelWidth = kTileVectors * kLanes;
constexpr Index kFewRows = 4;  // no more than these do not repay packing

// The processor does not follow short pieces of rows that lie far apart.
constexpr Index kRowsAhead = 4;

FASTGRU_INLINE void prefetch(const Line& line, Index at, Index count) {
  const char* const end = static_cast<char*>(line.from(at + count).data);
  for (const char* byte = static_cast<char*>(line.from(at).data); byte < end; byte += 64)
    __builtin_prefetch(byte);
}

// Line `k` of source[first_row : +depth], for at most a vector of columns: one row, or a pair.
template <bool paired>
FASTGRU_INLINE Floats load_line(const Matrix& source, Index first_row, Index depth, Index k,
                                Index column, Index width) {
  const auto row = [&](Index i)
                       INLINE_LAMBDA { return load(source.row(first_row + i), column, width); };
  if constexpr (!paired)
    return row(k);
  else
    return pair_lanes(row(2 * k), 2 * k + 1 < depth ? row(2 * k + 1) : Floats{});
}

// Copies source[first_row : +depth, first_column : +width] to lines `pitch` apart, padded with
// zeros to one vector. `width` is at most a vector.
template <bool paired>
void pack_columns(const Matrix& source, Index first_row, Index depth, Index first_column,
                  Index width, float* target, Index pitch) {
  const Index lines = words(depth, paired), per_line = 1 + paired;
  if (source.first.axis.dense() || !source.rows.dense()) {
    const Matrix local = source;
    for (Index k = 0; k < lines; ++k)
      store(target + k * pitch, load_line<paired>(local, first_row, depth, k, first_column, width));
    return;
  }
  const Matrix columns = source.transposed();
  Index k = 0;
  const auto pack_block = [&](Index count, const auto& load_column) INLINE_LAMBDA {
    Floats block[kLanes];
    UNROLLED_FOR (int i = 0; i < kLanes; ++i) block[i] = i < width ? load_column(i) : Floats{};
    transpose(block);
    UNROLLED_FOR (int i = 0; i < kLanes; ++i)
      if (i < count) store(target + (k + i) * pitch, block[i]);
  };
  constexpr Type unconverted = paired ? Type::bfloat16 : Type::float32;
  if (columns.first.type == unconverted && !columns.rows.offsets) {
    const Line corner = {columns.row(first_column).from(first_row).data, unconverted};
    const Index step = columns.rows.step;
    for (; (k + kLanes) * per_line <= depth; k += kLanes)
      pack_block(kLanes, [&](int i) INLINE_LAMBDA {
        return load(corner.from(i * step + k * per_line).floats());
      });
  }
  for (; k < lines; k += kLanes) {
    Floats loaded[kLanes];
    for (Index i = 0; i < width; ++i)
      loaded[i] = load_words<paired>(columns.row(first_column + i), first_row + k * per_line,
                                     depth - k * per_line);
    pack_block(lines - k, [&](int i) INLINE_LAMBDA { return loaded[i]; });
  }
}

// Copies source[first_row : +depth, first_column : +width] to consecutive panels of `vectors`
// vectors by `words(depth, paired)` lines.
template <int vectors>
void pack_panels(const Matrix& source, Index first_row, Index depth, Index first_column,
                 Index width, float* target, bool paired) {
  constexpr Index pitch = vectors * kLanes;
  const Index lines = words(depth, paired);
  const bool far_apart = source.rows.offsets || source.rows.step > 128;
  with_pairs(paired, [&]<bool pairs>() INLINE_LAMBDA {
    Index done = 0;
    const auto pack_rows = [&](Type type) INLINE_LAMBDA {  // a whole row at a time
      done = width / pitch * pitch;
      for (Index k = 0; k < lines && done; ++k) {
        const Index row = first_row + (1 + pairs) * k, left = first_row + depth - row;
        const Index to_next = pairs && left > 1 ? source.rows[row + 1] - source.rows[row] : 0;
        const Matrix own = {{source.row(row).data, type}, {left, to_next}};
        for (Index i = 0; far_apart && i <= pairs && 2 * kRowsAhead + i < left; ++i)
          prefetch({source.row(row + 2 * kRowsAhead + i).data, type}, first_column, width);
        for (Index column = 0; column < done; column += pitch)
          UNROLLED_FOR (int v = 0; v < pitch; v += kLanes)
            store(target + column * lines + k * pitch + v,
                  load_line<pairs>(own, 0, left, 0, first_column + column + v, kLanes));
      }
    };
    if (source.first.plain()) pack_rows(Type::float32);
    if (source.first.type == Type::bfloat16 && source.first.axis.dense()) pack_rows(Type::bfloat16);
    for (; done < width; done += kLanes)
      pack_columns<pairs>(source, first_row, depth, first_column + done, min(kLanes, width - done),
                          target + done / pitch * pitch * lines + done % pitch, pitch);
  });
}

struct Panel {
  const float* lines;
  Index line_step = kPanelWidth;
};

// The panels of a block of a matrix. They are packed unless so few rows will use them that they are
// better read where they lie, which takes whole vectors of float32.
class Panels {
 public:
  Panels() = default;
  Panels(const Matrix& source, Index first_row, Index depth, Index first_column, Index width,
         Index rows, float* memory, bool paired)
      : packed_(memory), depth_(words(depth, paired)) {
    if (rows <= kFewRows && !paired && source.first.plain() && !source.rows.offsets) {
      corner_ = {source.row(first_row).floats() + first_column, source.rows.step};
      in_place_ = width % kLanes ? width - width % kPanelWidth : width;
    }
    pack_panels<kTileVectors>(source, first_row, depth, first_column + in_place_, width - in_place_,
                              memory, paired);
  }

  Panel at(Index column) const {
    if (column < in_place_) return {corner_.lines + column, corner_.line_step};
    return {packed_ + (column - in_place_) * depth_};
  }

 private:
  Panel corner_ = {};
  const float* packed_ = nullptr;
  Index depth_ = 0, in_place_ = 0;  // so many leading columns are not packed
};

// Some rows times one packed panel.
struct PanelProduct {
  const float* const* rows;  // element k of row i is rows[i][k * row_step]
  Index count, row_step = 1;
  Panel panel;
  Index depth;                  // in lines
  bool paired = false;          // each element of the rows and the panel is two bfloat16 values
  const float* bias = nullptr;  // a line to add
  float* out;                   // vector v of row i goes to out + out_rows[i] + v * kLanes
  Axis out_rows;
  Index last_lanes = kLanes;  // how many lanes of the last vector to write
  bool accumulate = false;
};

template <int rows, int vectors, bool paired>
__attribute__((noinline)) void multiply_panel(const PanelProduct& p, Index first, Index tiles) {
  for (; tiles > 0; --tiles, first += rows) {
    const float *a[rows], *b[vectors];
    UNROLLED_FOR (int i = 0; i < rows; ++i) a[i] = p.rows[first + i];
    UNROLLED_FOR (int v = 0; v < vectors; ++v) b[v] = p.panel.lines + v * kLanes;
    Floats sums[rows][vectors];
    multiply_tile<FloatDots<Type::float32, paired>, partial_sums(rows, vectors)>(
        sums, a, p.row_step, b, p.panel.line_step, p.depth);
    if (p.bias)
      UNROLLED_FOR (int i = 0; i < rows; ++i)
        UNROLLED_FOR (int v = 0; v < vectors; ++v) sums[i][v] += load(p.bias + v * kLanes);

    const Index last_lanes = p.last_lanes;
    const Axis out_rows = p.out_rows;
    float* const corner = p.out;
    const bool accumulate = p.accumulate;
    UNROLLED_FOR (int i = 0; i < rows; ++i) {
      float* const out = corner + out_rows[first + i];
      UNROLLED_FOR (int v = 0; v < vectors; ++v) {
        const Index lanes = v == vectors - 1 ? last_lanes : kLanes;
        if (accumulate) sums[i][v] += load(out + v * kLanes, lanes);
        store(out + v * kLanes, sums[i][v], lanes);
      }
    }
  }
}

// Writes `width` neighbouring columns, at most a panel's, of each row. Copying the fresh `p` would
// stall until the last tile's stores have drained.
FASTGRU_INLINE void multiply_columns(PanelProduct&& p, Index width) {
  const Index vectors = ceil_div(width, kLanes);
  p.last_lanes = width - (vectors - 1) * kLanes;
  with_pairs(p.paired, [&]<bool paired>() INLINE_LAMBDA {
    with_constant<kTileVectors>(vectors, [&]<int n>() INLINE_LAMBDA {
      for_even_tiles<kTileRows>(p.count, [&]<int rows>(Index first, Index tiles) INLINE_LAMBDA {
        multiply_panel<rows, n, paired>(p, first, tiles);
      });
    });
  });
}

}  // namespace fastgru::FASTGRU_ISA
