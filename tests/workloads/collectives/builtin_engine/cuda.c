/* A fake libcuda.so.1. GPU memory is this process's, and the pattern kernel is C.
 *
 * FAKE_CUDA_INIT is the status of cuInit, FAKE_FREE the free bytes. Each context leaves a file
 * INDEX.PID in the directory FAKE_CONTEXTS, so that tests can find the ranks.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GPUS = 2, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101 };

static long get_setting(const char *name, long default_value) {
    return getenv(name) ? atol(getenv(name)) : default_value;
}

int cuInit(void) { return get_setting("FAKE_CUDA_INIT", 0); }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGetCount(int *count) { *count = getenv("CUDA_VISIBLE_DEVICES") ? 1 : GPUS; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "Fake GPU"); return 0; }
int cuDeviceGetPCIBusId(char *id, int size, int gpu) { snprintf(id, size, "0000:1%d:00.0", gpu); return 0; }
int cuDeviceGetUuid(char *uuid, int gpu) { memset(uuid, gpu, 16); return 0; }
int cuCtxSetCurrent(void) { return 0; }
int cuCtxSynchronize(void) { return 0; }
int cuStreamQuery(void) { return 0; }
int cuModuleLoadData(void) { return 0; }
int cuModuleGetFunction(void) { return 0; }
int cuMemGetInfo_v2(size_t *free) { *free = get_setting("FAKE_FREE", 1L << 36); return 0; }
int cuMemAlloc_v2(void **at, size_t size) { return (*at = malloc(size)) ? 0 : OUT_OF_MEMORY; }
int cuMemFree_v2(void *at) { free(at); return 0; }
int cuMemcpyHtoD_v2(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }

int cuGetErrorName(int status, const char **name) {
    *name = status == INVALID_DEVICE ? "CUDA_ERROR_INVALID_DEVICE" : "CUDA_ERROR_SYSTEM_NOT_READY";
    return 0;
}

int cuGetErrorString(int status, const char **text) {
    *text = status == INVALID_DEVICE ? "invalid device ordinal" : "system not yet initialized";
    return 0;
}

int cuDeviceGet(int *gpu, int index) {
    int count;
    cuDeviceGetCount(&count);
    *gpu = get_setting("CUDA_VISIBLE_DEVICES", index);
    return index < count ? 0 : INVALID_DEVICE;
}

int cuDevicePrimaryCtxRetain(void **context, int gpu) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d.%d", getenv("FAKE_CONTEXTS"), gpu, getpid());
    fclose(fopen(path, "w"));
    *context = NULL;
    return 0;
}

int cuLaunchKernel(void *kernel, int a, int b, int c, int d, int e, int f, int shared, void *stream,
                   void **arguments) {
    float *data = *(float **)arguments[0];
    uint64_t count = *(uint64_t *)arguments[1], *wrong = *(uint64_t **)arguments[2];
    uint64_t start = *(uint64_t *)arguments[3];
    uint32_t mask = *(uint32_t *)arguments[4], copies = *(uint32_t *)arguments[5];
    uint32_t weight = *(uint32_t *)arguments[6];
    for (uint64_t i = 0; i < count; i++) {
        uint64_t hash = (start + i) * 0x9E3779B97F4A7C15;
        uint32_t bits = (hash ^ hash >> 32) * 0xD6E8FEB86659FD93 >> 32;
        float value = (bits & mask) * copies + ((bits >> 29) + 1) * weight;
        if (wrong) *wrong += memcmp(data + i, &value, sizeof value) != 0;
        else data[i] = value;
    }
    return 0;
}
