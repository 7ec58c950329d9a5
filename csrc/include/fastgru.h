/* GRUs and linear layers for inference on a CPU, with no Python and no PyTorch.
 *
 * Only the `create` functions allocate. The `run` functions take no lock, make no system call and
 * start no thread. They write only to the caller's arrays, so threads may share a GRU or a layer.
 * Arrays are dense and row-major. A function that fails has changed nothing. */
#ifndef FASTGRU_H
#define FASTGRU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifndef FASTGRU_API /* the build of the shared library defines it */
#define FASTGRU_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum {
  FASTGRU_OK,
  FASTGRU_BAD_ARGUMENT,
  FASTGRU_TOO_LARGE, /* past one of the limits below */
  FASTGRU_OUT_OF_MEMORY,
  FASTGRU_NOT_FOUND,
  FASTGRU_UNKNOWN_FORMAT
};

typedef struct {
  int code;            /* FASTGRU_OK, which is 0, or an error */
  const char* message; /* a string constant that names the cause */
} fastgru_status;

#define FASTGRU_MAX_SIZE 1048576       /* inputs, hidden units or outputs */
#define FASTGRU_MAX_INT8_INPUTS 131071 /* the sum of more could overflow 32 bits */
#define FASTGRU_MAX_LAYERS 1024
#define FASTGRU_MAX_ROWS 65536           /* in one call */
#define FASTGRU_MAX_POSITIONS 2147483647 /* steps times rows, in one call */

enum { FASTGRU_FLOAT32, FASTGRU_BFLOAT16, FASTGRU_FLOAT16, FASTGRU_INT8 };

/* A weight matrix as PyTorch lays it out, (outputs, inputs). `create` copies it. */
typedef struct {
  const void* weight; /* 16-bit values must be finite, and int8 values at least -127 */
  const float* bias;  /* one for each output, or NULL */
  const float* scale; /* in int8 alone: the factor of each output's weights */
  int dtype;          /* of `weight` */
  int round_to; /* 0, or a dtype to which float32 weights are rounded, with no check of accuracy */
} fastgru_matrix;

/* Scratch memory of any alignment. Calls that run at the same time need one each. */
typedef struct {
  void* data;
  size_t bytes;
} fastgru_workspace;

/* ---- A stack of GRU layers ---- */

typedef struct fastgru_gru fastgru_gru;

typedef struct {
  int64_t inputs, hidden, layers;
  /* weight_ih and then weight_hh, for each layer and within it for each direction */
  const fastgru_matrix* matrices;
  bool bidirectional;
  bool reset_before; /* Python's reset_after=False */
  bool relu;         /* in the place of tanh */
  float zoneout;
} fastgru_gru_spec;

/* The optional arrays that apply to each step and row, as in Python. Each may be NULL. */
typedef struct {
  const bool* reset;         /* (steps, rows) */
  const float *decay, *hold; /* (steps, rows), or (steps, rows, hidden) if per unit */
  bool decay_per_unit, hold_per_unit;
} fastgru_per_step;

FASTGRU_API fastgru_status fastgru_gru_create(const fastgru_gru_spec* spec, fastgru_gru** gru);
FASTGRU_API void fastgru_gru_destroy(fastgru_gru* gru); /* NULL is allowed */

/* The size of a workspace that serves every call of at most so many steps and rows. */
FASTGRU_API fastgru_status fastgru_gru_workspace_bytes(const fastgru_gru* gru, int64_t steps,
                                                       int64_t rows, size_t* bytes);

/* input:  (steps, rows, inputs)
 * state:  (layers * directions, rows, hidden), which is read and then replaced; zeros at the start
 * output: (steps, rows, directions * hidden)
 * These and the workspace must not overlap. `per_step` may be NULL. */
FASTGRU_API fastgru_status fastgru_gru_run(const fastgru_gru* gru, int64_t steps, int64_t rows,
                                           const float* input, float* state, float* output,
                                           const fastgru_per_step* per_step,
                                           fastgru_workspace workspace);

/* ---- A linear layer ---- */

typedef struct fastgru_linear fastgru_linear;

typedef struct {
  int64_t inputs, outputs;
  fastgru_matrix matrix;
} fastgru_linear_spec;

FASTGRU_API fastgru_status fastgru_linear_create(const fastgru_linear_spec* spec,
                                                 fastgru_linear** linear);
FASTGRU_API void fastgru_linear_destroy(fastgru_linear* linear); /* NULL is allowed */

/* The size of a workspace that serves every call. */
FASTGRU_API fastgru_status fastgru_linear_workspace_bytes(const fastgru_linear* linear,
                                                          size_t* bytes);

/* input: (positions, inputs); output: (positions, outputs). These and the workspace must not
 * overlap. */
FASTGRU_API fastgru_status fastgru_linear_run(const fastgru_linear* linear, int64_t positions,
                                              const float* input, float* output,
                                              fastgru_workspace workspace);

/* ---- What `fastgru.export_c` writes ---- */

typedef struct {
  const char* name; /* as `named_modules` has it, in UTF-8 */
  const fastgru_gru_spec* gru;
  const fastgru_linear_spec* linear; /* one of the two is NULL */
} fastgru_module;

typedef struct {
  int format; /* this release reads format 1 */
  size_t count;
  const fastgru_module* modules;
} fastgru_model;

FASTGRU_API fastgru_status fastgru_find(const fastgru_model* model, const char* name,
                                        fastgru_module* module);

#ifdef __cplusplus
}
#endif
#endif
