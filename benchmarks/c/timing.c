/* timing MODULE STEPS SECONDS: streams noise through a GRU of models.h, and prints the mean and the
 * 99.9th percentile of a call in seconds. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "models.h"

enum { BLOCKS = 64, MOST_CALLS = 1 << 20 };

static double times[MOST_CALLS];

static void check(fastgru_status status) {
  if (status.code) fprintf(stderr, "%s\n", status.message), exit(1);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static int compare(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

int main(int argc, char** argv) {
  const int steps = atoi(argv[2]);
  const double seconds = atof(argv[3]);
  fastgru_module module;
  fastgru_gru* gru;
  fastgru_workspace workspace;
  check(fastgru_find(&models_weights, argv[1], &module));
  check(fastgru_gru_create(module.gru, &gru));
  check(fastgru_gru_workspace_bytes(gru, steps, 1, &workspace.bytes));
  workspace.data = malloc(workspace.bytes);
  const int64_t block = steps * module.gru->inputs, hidden = module.gru->hidden;
  float* const input = malloc(BLOCKS * block * sizeof(float));
  float* const state = calloc(module.gru->layers * hidden, sizeof(float));
  float* const output = malloc(steps * hidden * sizeof(float));
  for (int64_t i = 0; i < BLOCKS * block; ++i) input[i] = 2.0 * rand() / RAND_MAX - 1;

  /* Reading the clock takes about as long as a tiny step, so the mean comes from a second loop. */
  int calls = 0;
  for (double start = now(), last = start; calls < MOST_CALLS && last < start + seconds; ++calls) {
    const float* const x = input + calls % BLOCKS * block;
    check(fastgru_gru_run(gru, steps, 1, x, state, output, NULL, workspace));
    last += times[calls] = now() - last;
  }
  const double start = now();
  for (int call = 0; call < calls; ++call) {
    const float* const x = input + call % BLOCKS * block;
    check(fastgru_gru_run(gru, steps, 1, x, state, output, NULL, workspace));
  }
  const double mean = (now() - start) / calls;
  qsort(times, calls, sizeof *times, compare);
  printf("%.4g %.4g\n", mean, times[(int)(0.999 * calls)]);
  return 0;
}
