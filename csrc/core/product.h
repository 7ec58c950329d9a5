// The general matrix product, blocked for the caches and split over threads.
#pragma once

#include "panel.h"

namespace fastgru::FASTGRU_ISA {

// A block of b (384 KB) stays in the second-level cache while blocks of a's rows pass it.
constexpr Index kBlockDepth = 256, kBlockColumns = 384, kBlockRows = 96;
constexpr Index kProductWorkPerThread = 1 << 18;  // multiply-adds that repay waking a thread

// out = a @ b, plus `bias` on each row or, with `accumulate`, plus out itself.
struct Product {
  Matrix a, b, out;  // the rows of out are dense, and float32 with `bias` or `accumulate`
  Line bias = {};
  bool accumulate = false;
  float* row_sums = nullptr;  // if given, receives the sum of each row of a
  bool paired = false;        // a and b are rounded to bfloat16
};

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
};

// Part `index` of `parts` nearly equal ones, cut at multiples of `grain`.
inline Range share(Index total, Index index, Index parts, Index grain = 1) {
  const Index grains = ceil_div(total, grain);
  return {min(total, grains * index / parts * grain),
          min(total, grains * (index + 1) / parts * grain)};
}

// The size of the fewest equal blocks, in multiples of `grain`, of at most `most`.
inline Index even_block(Index total, Index most, Index grain = 1) {
  return round_up(ceil_div(total, ceil_div(total, most)), grain);
}

inline void add_to(float* target, const float* source, Index count) {
  for (Index i = 0; i < count; i += kLanes)
    store(target + i, load(target + i, count - i) + load(source + i, count - i), count - i);
}

template <bool paired>
void add_row_sums(const float* packed, Index count, Index depth, float* sums, bool first) {
  const auto add = [](Floats& sum, const float* line) INLINE_LAMBDA {
    if constexpr (paired)
      sum = add_pair_products(sum, load(line), (Floats)(0x3f803f80 + Bits{}));  // ones
    else
      sum += load(line);
  };
  for (Index i = 0; i < count; i += kLanes) {
    Floats parts[4] = {};
    const float* lines = packed + i * depth;
    Index k = 0;
    for (; k + 4 <= depth; k += 4)
      UNROLLED_FOR (int part = 0; part < 4; ++part) add(parts[part], lines + (k + part) * kLanes);
    for (; k < depth; ++k) add(parts[0], lines + k * kLanes);
    const Floats sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    store(sums + i, first ? sum : sum + load(sums + i, count - i), count - i);
  }
}

constexpr Index kProductFloats = (kBlockColumns + kBlockRows) * kBlockDepth + kBlockColumns;

// One thread's part: the given rows and columns of the result, summed over part of the depth.
inline void multiply_part(const Product& p, Range rows, Range columns, Range depths,
                          float* memory) {
  if (!rows.size() || !columns.size()) return;
  const Index block_depth = even_block(depths.size(), kBlockDepth << p.paired);
  const Index block_columns = even_block(columns.size(), kBlockColumns, kPanelWidth);
  // A shallow product is all writing, which is fastest along a few rows at a time.
  const Index block_rows = block_depth <= kFewRows ? max(kLanes, kTileRows) : kBlockRows;
  float* const bias = memory;
  float* const packed_columns = bias + block_columns;
  float* const packed_rows = packed_columns + block_columns * words(block_depth, p.paired);
  const bool by_rows = p.a.first.plain() && !p.row_sums;
  const float* pointers[kBlockRows];

  for (Index column = columns.begin; column < columns.end; column += block_columns) {
    const Index width = min(block_columns, columns.end - column);
    if (p.bias.data)
      for (Index i = 0; i < width; i += kLanes)
        store(bias + i, load(p.bias, column + i, width - i));
    for (Index k = depths.begin; k < depths.end; k += block_depth) {
      const Index depth = min(block_depth, depths.end - k), lines = words(depth, p.paired);
      const bool first = k == depths.begin;
      const Panels panels(p.b, k, depth, column, width, rows.size(), packed_columns, p.paired);
      for (Index row = rows.begin; row < rows.end; row += block_rows) {
        const Index count = min(block_rows, rows.end - row);
        if (!by_rows) pack_panels<1>(p.a.transposed(), k, depth, row, count, packed_rows, p.paired);
        if (p.row_sums && column == 0)
          with_pairs(p.paired, [&]<bool paired>() INLINE_LAMBDA {
            add_row_sums<paired>(packed_rows, count, lines, p.row_sums + row, first);
          });
        for (Index i = 0; i < count; ++i) {
          if (by_rows && p.paired) {
            if (i + kRowsAhead < count) prefetch(p.a.row(row + i + kRowsAhead), k, depth);
            pair_up(packed_rows + i * lines, p.a.row(row + i).floats() + k, depth);
          }
          pointers[i] = !by_rows   ? packed_rows + i / kLanes * kLanes * lines + i % kLanes
                        : p.paired ? packed_rows + i * lines
                                   : p.a.row(row + i).floats() + k;
        }

        const Axis& out_rows = p.out.rows;
        float* const out = out_rows.offsets ? p.out.first.floats() : p.out.row(row).floats();
        const Index* const offsets = out_rows.offsets ? out_rows.offsets + row : nullptr;
        for (Index i = 0; i < width; i += kPanelWidth)
          multiply_columns({.rows = pointers,
                            .count = count,
                            .row_step = by_rows ? 1 : kLanes,
                            .panel = panels.at(i),
                            .depth = lines,
                            .paired = p.paired,
                            .bias = first && p.bias.data ? bias + i : nullptr,
                            .out = out + column + i,
                            .out_rows = {count, out_rows.step, offsets},
                            .accumulate = p.accumulate || !first},
                           min(kPanelWidth, width - i));
      }
    }
  }
}

FASTGRU_INLINE Matrix rows_of(Matrix matrix, Range rows) {
  if (matrix.rows.offsets)
    return {matrix.first, {rows.size(), 0, matrix.rows.offsets + rows.begin}};
  return {matrix.row(rows.begin), {rows.size(), matrix.rows.step}};
}

// A 16-bit result is summed in float32, a block at a time.
constexpr Index kRoundedRows = 384, kSumFloats = kRoundedRows * kBlockColumns;

inline void multiply_and_round(const Product& p, Range rows, Range columns, float* memory,
                               float* block) {
  if (!rows.size() || !columns.size()) return;
  const Index most_rows =
      p.a.columns() > 64 ? kRoundedRows : 2 * kLanes;  // a shallow one is all writing
  const Index height = even_block(rows.size(), most_rows);
  const Index width = even_block(columns.size(), kBlockColumns, kPanelWidth);
  for (Index row = rows.begin; row < rows.end; row += height)
    for (Index column = columns.begin; column < columns.end; column += width) {
      const Range own_rows = {row, min(rows.end, row + height)};
      const Range own_columns = {column, min(columns.end, column + width)};
      const Matrix sums = dense(block, own_rows.size(), own_columns.size());
      multiply_part({.a = rows_of(p.a, own_rows),
                     .b = rows_of(p.b.transposed(), own_columns).transposed(),
                     .out = sums,
                     .row_sums = p.row_sums && column == 0 ? p.row_sums + row : nullptr,
                     .paired = p.paired},
                    {0, own_rows.size()}, {0, own_columns.size()}, {0, p.a.columns()}, memory);
      for (Index i = 0; i < own_rows.size(); ++i)
        write_rounded(p.out.row(row + i), column, sums.row(i).floats(), own_columns.size(),
                      p.paired);
    }
}

// Threads and their workspace, for one product after another.
class Gemm {
 public:
  // No product is larger than m by n by k, in some order of the three.
  Gemm(Arena& memory, Threads threads, Index m, Index n, Index k)
      : threads_(threads.for_work((m + 16.0) * (n + 16) * (k + 16), kProductWorkPerThread)),
        packed_(memory.take<float>(threads_.count * kProductFloats)),
        sums_(memory.take<float>(threads_.count * kSumFloats)) {}

  // All three sizes are at least 1.
  void operator()(const Product& p) const {
    const Index rows = p.a.rows.size, columns = p.b.columns(), depth = p.a.columns();
    // Even a single row pays for packing b, and even a depth of one for writing the result.
    const double work = double(rows + 2 * kTileRows) * round_up(columns, kLanes) * (depth + 16);
    const Threads threads = threads_.for_work(work, kProductWorkPerThread);
    const Index parts = threads.count;
    const bool rounded = p.out.first.type != Type::float32;
    if (parts > 1 && !rounded && rows * columns <= kSmallResult &&
        depth >= parts * max(64, min(rows, columns)))
      return split_depth(p, threads, work);

    // The grid of threads whose parts are the most nearly square packs the least.
    Index across = 1;
    const auto cost = [&](Index n) {
      const double height = round_up(ceil_div(rows, parts / n), kLanes);
      const double width = round_up(ceil_div(columns, n), kLanes);
      return (height + 2 * kLanes) * (width + kLanes);
    };
    for (Index n = 2; n <= parts; ++n)
      if (parts % n == 0 && cost(n) < cost(across)) across = n;
    in_parallel(threads, work, [&](int part) {
      const Range own_rows = share(rows, part / across, parts / across, kLanes);
      const Range own_columns = share(columns, part % across, across, kLanes);
      float* const packed = packed_ + part * kProductFloats;
      if (!rounded) return multiply_part(p, own_rows, own_columns, {0, depth}, packed);
      multiply_and_round(p, own_rows, own_columns, packed, sums_ + part * kSumFloats);
    });
  }

 private:
  static constexpr Index kSmallResult = 1 << 16;
  static_assert(2 * kSmallResult <= kSumFloats);  // room for its row sums too

  // A small result of a long sum, such as a weight gradient: each thread sums part of the depth,
  // and the parts are added in a fixed order.
  void split_depth(const Product& p, Threads threads, double work) const {
    const Index rows = p.a.rows.size, columns = p.b.columns(), depth = p.a.columns();
    const Index stride = round_up(rows * (columns + 1), 16);
    in_parallel(threads, work, [&](int part) {
      Product own = p;
      if (float* const sums = sums_ + part * stride; part) {
        own = {.a = p.a, .b = p.b, .out = dense(sums, rows, columns), .paired = p.paired};
        own.row_sums = p.row_sums ? sums + rows * columns : nullptr;
      }
      multiply_part(own, {0, rows}, {0, columns}, share(depth, part, threads.count),
                    packed_ + part * kProductFloats);
    });
    for (Index part = 1; part < threads.count; ++part) {
      const float* const sums = sums_ + part * stride;
      for (Index row = 0; row < rows; ++row)
        add_to(p.out.row(row).floats(), sums + row * columns, columns);
      if (p.row_sums) add_to(p.row_sums, sums + rows * columns, rows);
    }
  }

  const Threads threads_;
  float *const packed_, *const sums_;
};

}  // namespace fastgru::FASTGRU_ISA
