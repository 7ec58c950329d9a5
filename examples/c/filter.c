/* Filters raw float32 samples through the model of train.py: filter INPUT OUTPUT */
#include <stdio.h>
#include <stdlib.h>

#include "pedal.h"

enum { BLOCK = 64, HIDDEN = 16 };

static void check(fastgru_status status) {
  if (status.code == FASTGRU_OK) return;
  fprintf(stderr, "%s\n", status.message);
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 3) return fputs("usage: filter INPUT OUTPUT\n", stderr), 1;
  FILE* in = fopen(argv[1], "rb");
  if (!in) return perror(argv[1]), 1;
  FILE* out = fopen(argv[2], "wb");
  if (!out) return perror(argv[2]), 1;

  fastgru_module module;
  fastgru_gru* gru;
  fastgru_linear* head;
  check(fastgru_find(&pedal_weights, "gru", &module));
  check(fastgru_gru_create(module.gru, &gru));
  check(fastgru_find(&pedal_weights, "head", &module));
  check(fastgru_linear_create(module.linear, &head));

  size_t gru_bytes, head_bytes;
  check(fastgru_gru_workspace_bytes(gru, BLOCK, 1, &gru_bytes));
  check(fastgru_linear_workspace_bytes(head, &head_bytes));
  const size_t bytes = gru_bytes > head_bytes ? gru_bytes : head_bytes;
  const fastgru_workspace workspace = {malloc(bytes), bytes};

  /* The two `run` calls are all that an audio callback would do. */
  float samples[BLOCK], features[BLOCK * HIDDEN], state[HIDDEN] = {0};
  for (size_t count; (count = fread(samples, sizeof(float), BLOCK, in)) > 0;) {
    check(fastgru_gru_run(gru, count, 1, samples, state, features, NULL, workspace));
    check(fastgru_linear_run(head, count, features, samples, workspace));
    fwrite(samples, sizeof(float), count, out);
  }

  free(workspace.data);
  fastgru_linear_destroy(head);
  fastgru_gru_destroy(gru);
  return ferror(in) || ferror(out) || fclose(out);
}
