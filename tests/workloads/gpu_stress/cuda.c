/* A fake libcuda and libcublas: small GPUs in host memory, with a simulated clock.
 *
 * It does in C what the load's three kernels do. FAKE_FAULT is "NAME@UUID", for one device.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OUT_OF_MEMORY = 2, ECC_UNCORRECTABLE = 214, ROOM = 1 << 18, MAX = 4096, HOST = -1 };
static const double MEMORY_GBS = 880, PCIE_GBS = 25, NVLINK_GBS = 260, TFLOPS = 240;

static char *uuids[64];
static int devices, current, peer_access[64][64], products;
static double now;
static struct { char *start; size_t size; int device; } blocks[MAX];
static int block_count;

static int has(int device, const char *fault) {
    char expected[256];
    const char *set = getenv("FAKE_FAULT");
    if (device == HOST || !set) return 0;
    snprintf(expected, sizeof expected, "%s@%s", fault, uuids[device]);
    return !strcmp(set, expected);
}

static int owner(const char *at) {
    for (int n = block_count - 1; n >= 0; n--)
        if (at >= blocks[n].start && at < blocks[n].start + blocks[n].size) return blocks[n].device;
    abort();
}

static int allocate(void **out, size_t size, int device) {
    if (size > ROOM || has(device, "full")) return OUT_OF_MEMORY;
    blocks[block_count].size = size, blocks[block_count].device = device;
    *out = blocks[block_count++].start = calloc(1, size);
    return 0;
}

int cuInit(unsigned flags) {
    char *visible = strdup(getenv("CUDA_VISIBLE_DEVICES"));
    for (devices = 0; (uuids[devices] = strsep(&visible, ",")); devices++) continue;
    return 0;
}

int cuGetErrorName(int code, const char **name) {
    *name = code == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_ECC_UNCORRECTABLE";
    return 0;
}

int cuGetErrorString(int code, const char **text) { *text = "injected fault"; return 0; }
int cuDriverGetVersion(int *out) { *out = 13000; return 0; }
int cuDeviceGetCount(int *out) { *out = devices; return 0; }
int cuDeviceGet(int *out, int index) { *out = index; return 0; }
int cuDeviceGetAttribute(int *out, int which, int device) { *out = has(device, "volta") ? 7 : has(device, "old-cublas") ? 9 : 8; return 0; }
int cuDevicePrimaryCtxRetain(intptr_t *out, int device) { *out = device + 1; return 0; }
int cuCtxSetCurrent(intptr_t context) { current = context - 1; return 0; }
int cuCtxSynchronize(void) { return products && has(current, "ecc") ? ECC_UNCORRECTABLE : 0; }
int cuDeviceCanAccessPeer(int *out, int one, int other) { *out = !has(one, "alone") && !has(other, "alone"); return 0; }
int cuCtxEnablePeerAccess(intptr_t context, unsigned flags) { peer_access[current][context - 1] = 1; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = ROOM; return 0; }
int cuMemAlloc_v2(void **out, size_t size) { return allocate(out, size, current); }
int cuMemAllocHost_v2(void **out, size_t size) { return allocate(out, size, HOST); }
int cuMemFree_v2(void *at) { return 0; }
int cuMemFreeHost(void *at) { return 0; }
int cuMemcpyHtoD_v2(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuModuleLoadData(char **out, const char *ptx) { *out = strdup(ptx); return 0; }
int cuModuleGetFunction(char **out, char *module, const char *name) { *out = strdup(name); return !strstr(module, name); }
int cuEventCreate(double **out, unsigned flags) { *out = malloc(sizeof **out); return 0; }
int cuEventRecord(double *event, void *stream) { *event = now; return 0; }
int cuEventElapsedTime(float *out, double *start, double *end) { *out = (*end - *start) * 1e3; return 0; }

int cuMemcpyAsync(char *to, char *from, size_t size, void *stream) {
    int sender = owner(from), receiver = owner(to);
    int over_nvlink = sender != receiver && sender != HOST && receiver != HOST && peer_access[sender][receiver];
    double gbs = sender == receiver ? MEMORY_GBS : over_nvlink ? NVLINK_GBS : PCIE_GBS;
    const char *slow = sender == receiver ? "slow-memory" : over_nvlink ? "slow-nvlink" : "slow-pcie";
    now += size / gbs / 1e9 * (has(sender, slow) || has(receiver, slow) ? 2 : 1);
    memcpy(to, from, size);
    if (has(receiver, sender == HOST ? "bad-pcie" : over_nvlink ? "bad-nvlink" : "none")) to[size / 2] ^= 1;
    return 0;
}

static float single(uint16_t half) {
    union { uint32_t bits; float value; } number = {(uint32_t)half << 16};
    return number.value;
}

/* A FIFO named "gate" in this library's directory blocks the load until its writer closes it. */
static void wait_at_gate(void) {
    Dl_info library;
    char path[4096];
    dladdr(uuids, &library);
    snprintf(path, sizeof path, "%s/gate", dirname(strdup(library.dli_fname)));
    int gate = open(path, O_RDONLY);
    while (read(gate, path, 1) > 0) continue;
}

static void multiply(uint16_t *rows, uint16_t *columns, uint16_t *out, int side, double tflops) {
    if (!products++) wait_at_gate();
    while (has(current, "hang")) pause();
    if (has(current, "crash")) raise(SIGSEGV);
    now += 2. * side * side * side / tflops / 1e12 * (has(current, "slow-matrix") ? 2 : 1);
    for (int at = 0; at < side * side; at++) {
        union { float value; uint32_t bits; } sum = {0};
        for (int k = 0; k < side; k++)
            sum.value += single(rows[at / side * side + k]) * single(columns[at % side * side + k]);
        out[at] = (sum.bits + 0x7FFF + (sum.bits >> 16 & 1)) >> 16;
    }
    if (has(current, "always-wrong") || (products == 2 && has(current, "once-wrong"))) out[side + 5] ^= 1;
}

int cuLaunchKernel(const char *name, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned ty,
                   unsigned tz, unsigned shared, void *stream, uint64_t **a, void *extra) {
    if (!strcmp(name, "multiply")) {
        multiply((void *)*a[0], (void *)*a[1], (void *)*a[2], *a[3], TFLOPS / 3);
        return 0;
    }
    uint64_t *data = (void *)*a[0], words = *a[1], *table = (void *)*a[2], *wrong = (void *)*a[5];
    int fills = !strcmp(name, "fill");
    for (uint64_t i = 0; i < words; i++) {
        uint64_t word = table[i % *a[3]] ^ i * *a[4];
        if (fills) data[i] = word;
        else *wrong += data[i] != word;
    }
    /* Only the pattern test reaches the highest addresses. */
    if (fills && words > ROOM / 9) {
        if (has(current, "stuck-bit")) data[ROOM / 9] |= 1 << 20;
        if (has(current, "aliased")) data[0] = data[ROOM / 9];
    }
    return 0;
}

int cublasGetProperty(int part, int *out) { *out = part ? 1 : has(current, "old-cublas") ? 11 : 13; return 0; }
int cublasCreate_v2(void **out) { *out = uuids; return 0; }
int cublasSetMathMode(void *handle, int mode) { return 0; }

int cublasGemmEx(void *handle, int transpose_a, int transpose_b, int m, int n, int k, float *alpha, void *a,
                 int a_type, int lda, void *b, int b_type, int ldb, float *beta, void *c, int c_type, int ldc) {
    if (transpose_a != 1 || transpose_b || *alpha != 1 || *beta || m != n || n != k || ldc != m) return 15;
    multiply(b, a, c, m, TFLOPS);
    return 0;
}
