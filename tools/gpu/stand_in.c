/* A stand-in for NVIDIA's driver, whose device memory is the host's. It runs no kernel itself. */
#include <stdint.h>
#include <string.h>

int capability = 80;
const char *failing; /* the name of a function that reports an error */
long launches, loads, waits;
int (*on_launch)(void *cubin, const unsigned *sizes, void *stream, void **parameters);

#define FUNCTION(name, parameters, work)                    \
    int name parameters {                                   \
        if (failing && !strcmp(failing, #name)) return 999; \
        work;                                               \
        return 0;                                           \
    }

FUNCTION(cuInit, (unsigned flags), )
FUNCTION(cuGetErrorName, (int code, const char **name), *name = "CUDA_ERROR_UNKNOWN")
FUNCTION(cuDeviceGetCount, (int *count), *count = 1)
FUNCTION(cuCtxGetDevice, (int *device), *device = 0)
FUNCTION(cuDeviceGetAttribute, (int *value, int attribute, int device),
         *value = attribute == 75 ? capability / 10 : capability % 10)
FUNCTION(cuModuleLoadData, (void **module, void *cubin), loads++; *module = cubin)
FUNCTION(cuModuleGetFunction, (void **function, void *module, const char *name), *function = module)
FUNCTION(cuFuncSetAttribute, (void *function, int attribute, int value), )
FUNCTION(cuMemcpyDtoHAsync_v2, (void *target, void *source, size_t size, void *stream),
         memcpy(target, source, size))
FUNCTION(cuStreamSynchronize, (void *stream), waits++)
FUNCTION(cuLaunchKernel,
         (void *function, unsigned across, unsigned down, unsigned deep, unsigned threads,
          unsigned threads_down, unsigned threads_deep, unsigned shared_bytes, void *stream,
          void **parameters, void **extra),
         launches++;
         if (on_launch) return on_launch(
             function,
             ((unsigned[]){across, down, deep, threads, threads_down, threads_deep, shared_bytes}),
             stream, parameters))
