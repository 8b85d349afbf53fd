/* The few CUDA driver calls that the example needs. They are looked up at run time, so it builds with no CUDA
 * toolkit or driver. A program that has a toolkit would use cudaMalloc and cudaMemcpy instead. */
#ifndef EXAMPLE_DRIVER_H
#define EXAMPLE_DRIVER_H

#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

/* Each returns 0 on success. */
typedef struct {
  int (*init)(unsigned flags);
  int (*get_device)(int* device, int ordinal);
  int (*retain_primary_context)(void** context, int device);
  int (*set_context)(void* context);
  int (*allocate)(void** device_memory, size_t bytes);
  int (*release)(void* device_memory);
  int (*upload)(void* device_memory, const void* host_memory, size_t bytes);
  int (*download)(void* host_memory, const void* device_memory, size_t bytes);
} Driver;

static int find_entry(void* library, const char* name, void* entry) {
  void* address = dlsym(library, name);
  memcpy(entry, &address, sizeof address);
  return address != NULL;
}

/* Makes the first GPU's primary context current. Returns 0 if it cannot. */
static int open_driver(Driver* driver) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* context = NULL;
  int device = 0;
  return library != NULL && find_entry(library, "cuInit", &driver->init) &&
         find_entry(library, "cuDeviceGet", &driver->get_device) &&
         find_entry(library, "cuDevicePrimaryCtxRetain", &driver->retain_primary_context) &&
         find_entry(library, "cuCtxSetCurrent", &driver->set_context) &&
         find_entry(library, "cuMemAlloc_v2", &driver->allocate) &&
         find_entry(library, "cuMemFree_v2", &driver->release) &&
         find_entry(library, "cuMemcpyHtoD_v2", &driver->upload) &&
         find_entry(library, "cuMemcpyDtoH_v2", &driver->download) && driver->init(0) == 0 &&
         driver->get_device(&device, 0) == 0 && driver->retain_primary_context(&context, device) == 0 &&
         driver->set_context(context) == 0;
}

#endif
