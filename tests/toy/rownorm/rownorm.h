/* The public header of the operation "rownorm": Y = X / sqrt(mean(X^2)), along each row. */
#ifndef ROWNORM_H
#define ROWNORM_H

#include <tilehound/tilehound.h>

typedef struct rownorm_args {
  size_t struct_size;
  int64_t rows;
  int64_t columns;
  const float* x;
  float* y;
} rownorm_args;

#endif
