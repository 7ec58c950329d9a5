// A frozen linear layer.
#pragma once

#include "frozen.h"
#include "partition.h"

namespace fastgru::FASTGRU_ISA {

// One thread's share of the layer. It takes a chunk of rows at a time, which stays in cache.
class LinearWorker {
 public:
  LinearWorker(Arena& memory, const FrozenLinear& layer, const Matrix& x)
      : layer_(layer),
        x_(x),
        chunk_rows_(min(x.rows.size, kChunkRows)),
        rounded_(memory, chunk_rows_, layer.inputs),
        staged_(memory.take<float>(x.first.plain() ? 0 : chunk_rows_ * layer.inputs)),
        last_sums_(memory.take<float>(chunk_rows_ * kLanes)) {}

  void run(Range rows, Range units, float* output) const {
    const Index inputs = layer_.inputs, outputs = layer_.outputs;
    const Index whole_end = units.end - units.size() % kLanes;
    for (Index first = rows.begin; first < rows.end; first += chunk_rows_) {
      const Index count = min(chunk_rows_, rows.end - first);
      const float* pointers[kChunkRows];
      for (Index i = 0; i < count; ++i) {
        const Line line = x_.row(first + i);
        if (!line.plain()) read(staged_ + i * inputs, line, 0, inputs);
        pointers[i] = line.plain() ? line.floats() : staged_ + i * inputs;
      }
      const auto rounded = rounded_.for_frozen(layer_.weights, layer_.set, pointers, count, inputs);
      float* const out = output + first * outputs;
      multiply(rounded, count, {units.begin, whole_end}, out + units.begin, outputs);
      // Sums are stored as whole vectors, so those of a partial strip cannot go to the output.
      if (whole_end == units.end) continue;
      multiply(rounded, count, {whole_end, units.end}, last_sums_, kLanes);
      for (Index i = 0; i < count; ++i)
        write({out + i * outputs}, whole_end, last_sums_ + i * kLanes, units.end - whole_end);
    }
  }

 private:
  static constexpr Index kChunkRows = 96, kListed = 8 * kTileVectors;

  void multiply(const float* const* rows, Index count, Range units, float* out,
                Index stride) const {
    const auto places = StripPlaces::of(layer_.weights, layer_.inputs);
    for (Index unit = units.begin; unit < units.end;) {
      Strip list[kListed];
      Index listed = 0;
      for (; listed < kListed && unit < units.end; unit += kLanes)
        list[listed++] = {places[unit / kLanes], out + unit - units.begin};
      multiply_frozen(layer_.weights, layer_.set, {rows, layer_.inputs, stride}, count,
                      {list, fill_tiles(list, listed)});
    }
  }

  const FrozenLinear& layer_;
  const Matrix& x_;
  const Index chunk_rows_;
  const RoundedRows rounded_;
  float *const staged_, *const last_sums_;
};

inline Index linear_forward(const FrozenLinear& layer, const Matrix& x, float* output,
                            Threads threads, Arena memory) {
  // Threads split the longer side of the output. Reading a weight takes as long as a few rows.
  const Index rows = x.rows.size, outputs = layer.outputs;
  const bool splits_rows = rows >= outputs;
  const double work =
      double(rows + 3) * round_up(outputs, kLanes) * layer.weights.cost(layer.inputs);
  const Threads parts = threads.for_work(work, kScanWorkPerThread)
                            .at_most(splits_rows ? rows : ceil_div(outputs, kPanelWidth));
  const Slices slices(memory, parts.count, [&](Arena& own) { LinearWorker(own, layer, x); });
  if (memory.only_measures()) return memory.bytes();
  in_parallel(parts, work, [&](int part) {
    Arena own(slices[part]);
    const LinearWorker worker(own, layer, x);
    if (splits_rows) return worker.run(share(rows, part, parts.count), {0, outputs}, output);
    worker.run({0, rows}, share(outputs, part, parts.count, kPanelWidth), output);
  });
  return memory.bytes();
}

}  // namespace fastgru::FASTGRU_ISA
