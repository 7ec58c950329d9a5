// The register tiles that every matrix product is made of, and the packing of their operands.
#pragma once

#include "vector.h"

namespace fastgru::FASTGRU_ISA {

constexpr int kPanelVectors = 3;
constexpr int kPanelWidth = kPanelVectors * kLanes;
constexpr Index kFewRows = 4;  // no more than these do not repay packing

// Copies source[first_row : +depth, first_column : +width] to lines `pitch` apart, padded with
// zeros to one vector. `width` is at most a vector.
inline void pack_strip(const Matrix& source, Index first_row, Index depth, Index first_column,
                       Index width, float* target, Index pitch) {
  if (source.first.axis.dense() || !source.rows.dense()) {
    const Matrix local = source;
    for (Index k = 0; k < depth; ++k)
      store(target + k * pitch, load(local.row(first_row + k), first_column, width));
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
  if (columns.first.plain() && !columns.rows.offsets) {
    const float* corner = columns.row(first_column).floats() + first_row;
    const Index step = columns.rows.step;
    for (; k + kLanes <= depth; k += kLanes)
      pack_block(kLanes, [&](int i) INLINE_LAMBDA { return load(corner + i * step + k); });
  }
  for (; k < depth; k += kLanes)
    pack_block(depth - k, [&](int i) INLINE_LAMBDA {
      return load(columns.row(first_column + i), first_row + k, depth - k);
    });
}

// Copies source[first_row : +depth, first_column : +width] to consecutive panels of `vectors`
// vectors by `depth` lines.
template <int vectors>
void pack_panels(const Matrix& source, Index first_row, Index depth, Index first_column,
                 Index width, float* target) {
  constexpr Index pitch = vectors * kLanes;
  const auto strip = [&](Index column) {
    return target + column / pitch * pitch * depth + column % pitch;
  };
  Index done = 0;
  if (source.first.plain()) {  // whole rows at a time, which the prefetcher follows
    done = width / pitch * pitch;
    for (Index k = 0; k < depth && done; ++k) {
      const float* row = source.row(first_row + k).floats() + first_column;
      for (Index column = 0; column < done; column += pitch)
        UNROLLED_FOR (int v = 0; v < pitch; v += kLanes)
          store(target + column * depth + k * pitch + v, load(row + column + v));
    }
  }
  for (; done < width; done += kLanes)
    pack_strip(source, first_row, depth, first_column + done, min(kLanes, width - done),
               strip(done), pitch);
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
         Index rows, float* memory)
      : packed_(memory), depth_(depth) {
    if (rows <= kFewRows && source.first.plain() && !source.rows.offsets) {
      corner_ = {source.row(first_row).floats() + first_column, source.rows.step};
      in_place_ = width % kLanes ? width - width % kPanelWidth : width;
    }
    pack_panels<kPanelVectors>(source, first_row, depth, first_column + in_place_,
                               width - in_place_, memory);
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
  Index depth;
  const float* bias = nullptr;  // a line to start from
  float* out;                   // vector v of row i goes to out + out_rows[i] + v * vector_step
  Axis out_rows;
  Index vector_step = kLanes;
  Index last_lanes = kLanes;  // how many lanes of the last vector to write
  bool accumulate = false;
};

template <int rows, int vectors>
FASTGRU_INLINE void multiply_tile(const PanelProduct& p, Index first) {
  // A short tile keeps several partial sums, or each multiply would wait for the one before.
  constexpr int most = kTileRows * kPanelVectors / (rows * vectors);
  constexpr int parts = rows * vectors >= 8 ? 1 : most >= 4 && rows * vectors <= 3 ? 4 : 2;
  Floats sums[parts][rows][vectors] = {};
  const float* a[rows];
  UNROLLED_FOR (int i = 0; i < rows; ++i) a[i] = p.rows[first + i];
  if (p.bias)
    UNROLLED_FOR (int i = 0; i < rows; ++i)
      UNROLLED_FOR (int v = 0; v < vectors; ++v) sums[0][i][v] = load(p.bias + v * kLanes);

  const float* line = p.panel.lines;
  const Index row_step = p.row_step, line_step = p.panel.line_step;
  Index at = 0, left = p.depth;
  const auto advance = [&](int part) INLINE_LAMBDA {
    Floats b[vectors];
    UNROLLED_FOR (int v = 0; v < vectors; ++v) b[v] = load(line + v * kLanes);
    UNROLLED_FOR (int i = 0; i < rows; ++i) {
      const Floats value = splat(a[i][at]);
      UNROLLED_FOR (int v = 0; v < vectors; ++v) sums[part][i][v] += value * b[v];
    }
    line += line_step;
    at += row_step;
  };
  for (; left >= parts; left -= parts)
    UNROLLED_FOR (int part = 0; part < parts; ++part) advance(part);
  if constexpr (parts > 1)
    for (; left > 0; --left) advance(0);

  const Index vector_step = p.vector_step, last_lanes = p.last_lanes;
  const Axis out_rows = p.out_rows;
  float* const corner = p.out;
  const bool accumulate = p.accumulate;
  UNROLLED_FOR (int i = 0; i < rows; ++i) {
    float* out = corner + out_rows[first + i];
    UNROLLED_FOR (int v = 0; v < vectors; ++v) {
      Floats sum = sums[0][i][v];
      UNROLLED_FOR (int part = 1; part < parts; ++part) sum += sums[part][i][v];
      const Index lanes = v == vectors - 1 ? last_lanes : kLanes;
      if (accumulate) sum += load(out + v * vector_step, lanes);
      store(out + v * vector_step, sum, lanes);
    }
  }
}

template <int rows, int vectors>
__attribute__((noinline)) void multiply_tiles(const PanelProduct& p, Index first, Index tiles) {
  for (; tiles > 0; --tiles, first += rows) multiply_tile<rows, vectors>(p, first);
}

// Rows are written in order. Tiles are made as even as can be: 20 rows are 7, 7 and 6.
template <int vectors>
FASTGRU_INLINE void multiply_panel(const PanelProduct& p) {
  const auto run = [&](Index rows, Index first, Index tiles) INLINE_LAMBDA {
    with_constant<kTileRows>(
        rows, [&]<int n>() INLINE_LAMBDA { multiply_tiles<n, vectors>(p, first, tiles); });
  };
  if (p.count <= kTileRows) return run(p.count, 0, 1);
  const Index tiles = ceil_div(p.count, kTileRows), rows = p.count / tiles,
              taller = p.count % tiles;
  if (taller) run(rows + 1, 0, taller);
  run(rows, taller * (rows + 1), tiles - taller);
}

// Writes `width` neighbouring columns, at most a panel's, of each row. Copying the fresh `p` would
// stall until the last tile's stores have drained.
inline void multiply_columns(PanelProduct&& p, Index width) {
  const Index vectors = ceil_div(width, kLanes);
  p.last_lanes = width - (vectors - 1) * kLanes;
  with_constant<kPanelVectors>(vectors, [&]<int n>() INLINE_LAMBDA { multiply_panel<n>(p); });
}

}  // namespace fastgru::FASTGRU_ISA
