/* Stands in for libcuda.so.1 where only its version matters. */
#include <stdlib.h>

int cuDriverGetVersion(int* version) {
  const char* text = getenv("FAKE_CUDA_VERSION");
  *version = text != NULL ? atoi(text) : 0;
  return 0;
}
