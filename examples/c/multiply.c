/* Multiplies f16 matrices with a kernel from a pack, and checks the result on the CPU.
 *
 *   tilehound tune 16x4096x4096
 *   tilehound db export layer.pack
 *   multiply layer.pack 16x4096x4096
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <tilehound/tilehound.h>

#include "driver.h"

typedef uint16_t Half;

static Driver driver;

static void require(int condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "multiply: %s\n", message);
  exit(1);
}

static void check(tilehound_status status) {
  if (status != TILEHOUND_OK) require(0, tilehound_last_error());
}

static void print_warning(const char* message, void* user_data) {
  (void)user_data;
  fprintf(stderr, "warning: %s\n", message);
}

static double value_of(Half half) {
  const int exponent = half >> 10 & 31;
  const int fraction = half & 1023;
  const double size = exponent == 0 ? ldexp(fraction, -24) : ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) return NAN;
  return half >> 15 ? -size : size;
}

/* Of either sign, and from 1/4 to 1 in size. */
static Half* random_matrix(int64_t elements) {
  Half* matrix = malloc((size_t)elements * sizeof(Half));
  require(matrix != NULL, "the host is out of memory");
  for (int64_t i = 0; i < elements; ++i) matrix[i] = (Half)((rand() % 2) << 15 | (0x3400 + rand() % 0x800));
  return matrix;
}

static void* device_copy(const Half* matrix, int64_t elements) {
  const size_t bytes = (size_t)elements * sizeof(Half);
  void* copy = NULL;
  require(driver.allocate(&copy, bytes) == 0, "the GPU is out of memory");
  require(driver.upload(copy, matrix, bytes) == 0, "cannot copy to the GPU");
  return copy;
}

/* d = a @ b.T */
static void multiply(tilehound_context* context, int64_t m, int64_t n, int64_t k, const Half* a,
                     const Half* b, Half* d) {
  void* device_a = device_copy(a, m * k);
  void* device_b = device_copy(b, n * k);
  tilehound_gemm_args args = tilehound_default_gemm_args();
  args.a_type = args.b_type = args.d_type = TILEHOUND_F16;
  args.layout = TILEHOUND_LAYOUT_TN;
  args.m = m;
  args.n = n;
  args.k = k;
  args.a = device_a;
  args.lda = k;
  args.b = device_b;
  args.ldb = k;
  args.d = device_copy(d, m * n);
  args.ldd = n;

  check(tilehound_gemm_scratch_bytes(context, &args, &args.scratch_bytes));
  if (args.scratch_bytes > 0) {
    require(driver.allocate(&args.scratch, args.scratch_bytes) == 0, "the GPU is out of memory");
  }
  tilehound_choice choice = {.struct_size = sizeof choice};
  check(tilehound_gemm_choice(context, &args, &choice));
  printf("kernel: %s (%s)\n", choice.config, choice.miss == TILEHOUND_MISS_NONE ? "tuned" : "a stand-in");

  check(tilehound_gemm(context, &args, NULL));
  require(driver.download(d, args.d, (size_t)(m * n) * sizeof(Half)) == 0, "cannot copy from the GPU");

  driver.release(device_a);
  driver.release(device_b);
  driver.release(args.d);
  if (args.scratch != NULL) driver.release(args.scratch);
}

/* Some 2,000 elements from all over d, the last among them. */
static void verify(int64_t m, int64_t n, int64_t k, const Half* a, const Half* b, const Half* d) {
  int count = 0;
  for (int64_t index = m * n - 1; index >= 0; index -= (m * n / 2000) | 1, ++count) {
    double sum = 0;
    for (int64_t i = 0; i < k; ++i) sum += value_of(a[index / n * k + i]) * value_of(b[index % n * k + i]);
    /* The rounding to f16, and then the fp32 sum's own error. */
    const double tolerance = 1e-3 * fabs(sum) + 1e-5 * (double)k;
    require(fabs(value_of(d[index]) - sum) <= tolerance, "the result differs from the CPU's");
  }
  printf("result: %d sampled elements match the CPU's\n", count);
}

static int is_loaded(const char* library) {
  FILE* maps = fopen("/proc/self/maps", "r");
  char line[4096];
  int found = 0;
  require(maps != NULL, "cannot read /proc/self/maps");
  while (fgets(line, sizeof line, maps) != NULL) found |= strstr(line, library) != NULL;
  fclose(maps);
  printf("%s: %s\n", library, found ? "loaded" : "not loaded");
  return found;
}

int main(int argc, char** argv) {
  int m = 16;
  int n = 4096;
  int k = 4096;
  char extra = 0;
  if (argc < 2 || argc > 3 || (argc == 3 && sscanf(argv[2], "%7dx%7dx%7d%c", &m, &n, &k, &extra) != 3) ||
      m < 1 || n < 1 || k < 1) {
    fprintf(stderr, "usage: multiply PACK [MxNxK]\n");
    return 2;
  }

  tilehound_options options = tilehound_default_options();
  options.path = argv[1];
  options.on_warning = print_warning;
  tilehound_context* context = NULL;
  check(tilehound_create(&options, &context));
  require(open_driver(&driver), "cannot open the CUDA driver");

  Half* a = random_matrix((int64_t)m * k);
  Half* b = random_matrix((int64_t)n * k);
  Half* d = random_matrix((int64_t)m * n);
  multiply(context, m, n, k, a, b, d);
  verify(m, n, k, a, b, d);
  require(is_loaded("libnvrtc") + is_loaded("libcublas") == 0,
          "a pack needs neither library; is this a database?");

  free(a);
  free(b);
  free(d);
  tilehound_destroy(context);
  return 0;
}
