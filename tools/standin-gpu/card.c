/* The stand-in card that `run` builds: as much of the driver, the runtime and NVML as a CUDA
 * build of PyTorch needs to find a GPU. Kernels are checked against the card and never executed. */
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    NO_DEVICE = 100,
    NO_IMAGE = 209,
    OLD_DRIVER = 35,
    PTX = 1,
    ARCH_ONLY = 1 << 20,
    FAMILY = 1 << 21
};

static const char *setting(const char *name, const char *fallback) {
    const char *v = getenv(name);
    return v ? v : fallback;
}

static int cc(void) {
    return atoi(setting("STANDIN_SM", "120"));
}

static int driver_cuda(void) {
    int a = 0, b = 0;
    sscanf(setting("STANDIN_CUDA", "13.0"), "%d.%d", &a, &b);
    return a * 1000 + b * 10;
}

static int count(void) {
    const char *v = getenv("CUDA_VISIBLE_DEVICES");
    return v && (!*v || *v == '-') ? 0 : atoi(setting("STANDIN_COUNT", "1"));
}

static const char *name(void) {
    return setting("STANDIN_NAME", "NVIDIA RTX PRO 4000 Blackwell");
}

static const size_t MEMORY = 24ull << 30;

static int init(void) {
    const char *fault = setting("STANDIN_FAULT", "0");
    while (!strcmp(fault, "hang")) {
        pause();
    }
    return atoi(fault) ? atoi(fault) : count() ? 0 : NO_DEVICE;
}

static const char *error_text(int e) {
    switch (e) {
    case 0:
        return "no error";
    case OLD_DRIVER:
        return "CUDA driver version is insufficient for CUDA runtime version";
    case NO_DEVICE:
        return "no CUDA-capable device is detected";
    case NO_IMAGE:
        return "no kernel image is available for execution on the device";
    case 214:
        return "uncorrectable ECC error encountered";
    case 710:
        return "device-side assert triggered";
    case 719:
        return "unspecified launch failure";
    case 802:
        return "system not yet initialized";
    case 803:
        return "system has unsupported display driver / cuda driver combination";
    case 804:
        return "forward compatibility was attempted on non supported HW";
    case 801:
        return "operation not supported";
    default:
        return "unknown error";
    }
}

static int attribute(int *out, int which) {
    *out = which == 75   ? cc() / 10
           : which == 76 ? cc() % 10
           : which == 16 ? 64
           : which == 10 ? 32
           : which == 1  ? 1024
                         : 0;
    return 0;
}

static int has_image(const unsigned char *fatbin) {
    const unsigned char *entry = fatbin + *(uint16_t *)(fatbin + 6),
                        *end = entry + *(uint64_t *)(fatbin + 8);
    for (; entry < end; entry += *(uint32_t *)(entry + 4) + *(uint64_t *)(entry + 8)) {
        int arch = *(uint32_t *)(entry + 28);
        uint64_t flags = *(uint64_t *)(entry + 40);
        if (flags & ARCH_ONLY) {
            if (arch == cc()) {
                return 1;
            }
        } else if (*(uint16_t *)entry == PTX && !(flags & FAMILY)) {
            if (arch <= cc()) {
                return 1;
            }
        } else if (arch / 10 == cc() / 10 && arch <= cc()) {
            return 1;
        }
    }
    return 0;
}

/* Driver API */
int cuInit(unsigned flags) {
    return init();
}

int cuDriverGetVersion(int *v) {
    *v = driver_cuda();
    return 0;
}

int cuDeviceGetCount(int *n) {
    *n = count();
    return 0;
}

int cuDeviceGet(int *d, int i) {
    *d = i;
    return i < count() ? 0 : 101;
}

int cuDeviceGetName(char *s, int n, int d) {
    snprintf(s, n, "%s", name());
    return 0;
}

int cuDeviceGetAttribute(int *v, int which, int d) {
    return attribute(v, which);
}

int cuDeviceComputeCapability(int *major, int *minor, int d) {
    *major = cc() / 10;
    *minor = cc() % 10;
    return 0;
}

int cuDeviceTotalMem_v2(size_t *n, int d) {
    *n = MEMORY;
    return 0;
}

int cuDeviceGetUuid(char *u, int d) {
    memset(u, d + 1, 16);
    return 0;
}

int cuDeviceGetUuid_v2(char *u, int d) {
    return cuDeviceGetUuid(u, d);
}

int cuDeviceGetPCIBusId(char *s, int n, int d) {
    snprintf(s, n, "0000:%02x:00.0", d + 1);
    return 0;
}

int cuGetErrorString(int e, const char **s) {
    *s = error_text(e);
    return 0;
}

int cuGetErrorName(int e, const char **s) {
    *s = e ? "CUDA_ERROR" : "CUDA_SUCCESS";
    return 0;
}

int cuDevicePrimaryCtxRetain(void **c, int d) {
    *c = (void *)1;
    return 0;
}

int cuDevicePrimaryCtxGetState(int d, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return 0;
}

int cuCtxCreate_v2(void **c, unsigned flags, int d) {
    *c = (void *)1;
    return 0;
}

int cuCtxGetCurrent(void **c) {
    *c = (void *)1;
    return 0;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *free = *total = MEMORY;
    return 0;
}

int cuMemAlloc_v2(void **p, size_t n) {
    return (*p = calloc(1, n)) ? 0 : 2;
}

int cuMemFree_v2(void *p) {
    free(p);
    return 0;
}

int cuMemcpyHtoD_v2(void *to, const void *from, size_t n) {
    memmove(to, from, n);
    return 0;
}

int cuMemcpyDtoH_v2(void *to, const void *from, size_t n) {
    memmove(to, from, n);
    return 0;
}

/* NVML */
int nvmlSystemGetDriverVersion(char *s, unsigned n) {
    snprintf(s, n, "%s", setting("STANDIN_DRIVER", "580.65.06"));
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *n) {
    *n = atoi(setting("STANDIN_COUNT", "1"));
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned i, void **h) {
    *h = (void *)(uintptr_t)(i + 1);
    return 0;
}

int nvmlDeviceGetName(void *h, char *s, unsigned n) {
    return cuDeviceGetName(s, n, 0);
}

int nvmlDeviceGetMemoryInfo(void *h, uint64_t *m) {
    m[0] = m[1] = MEMORY;
    m[2] = 0;
    return 0;
}

/* Runtime API. A kernel's handle is its host stub; `kernels` maps it to its fatbin. */
enum { SLOTS = 1 << 20 };

static struct {
    const void *stub;
    const unsigned char *fatbin;
} kernels[SLOTS];

static size_t slot(const void *stub) {
    size_t i = ((uintptr_t)stub * 0x9E3779B97F4A7C15ull) >> 44;
    while (kernels[i].stub && kernels[i].stub != stub) {
        i = (i + 1) % SLOTS;
    }
    return i;
}

static __thread int last, device;

static int launch(const void *stub) {
    const unsigned char *fatbin = kernels[slot(stub)].fatbin;
    int error = fatbin && !has_image(fatbin) ? NO_IMAGE : atoi(setting("STANDIN_LAUNCH", "0"));
    return error ? (last = error) : 0;
}

void **__cudaRegisterFatBinary(void **wrapper) {
    return wrapper;
}

void __cudaRegisterFunction(void **wrapper, const void *stub) {
    size_t i = slot(stub);
    kernels[i].stub = stub;
    kernels[i].fatbin = wrapper[1];
}

int __cudaGetKernel(const void **handle, const void *stub) {
    *handle = stub;
    return 0;
}

int __cudaLaunchKernel(const void *stub) {
    return launch(stub);
}

cudaError_t cudaLaunchKernel(const void *stub, dim3 g, dim3 b, void **a, size_t m, cudaStream_t s) {
    return launch(stub);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *stub, void **a) {
    return launch(stub);
}

cudaError_t cudaGetLastError(void) {
    int e = last;
    last = 0;
    return e;
}

cudaError_t cudaPeekAtLastError(void) {
    return last;
}

const char *cudaGetErrorString(cudaError_t e) {
    return error_text(e);
}

cudaError_t cudaDriverGetVersion(int *v) {
    return cuDriverGetVersion(v);
}

cudaError_t cudaGetDeviceCount(int *n) {
    *n = count();
    return driver_cuda() / 1000 < CUDART_VERSION / 1000 ? OLD_DRIVER : init();
}

cudaError_t cudaGetDevice(int *d) {
    *d = device;
    return 0;
}

cudaError_t cudaSetDevice(int d) {
    device = d;
    return 0;
}

cudaError_t cudaDeviceGetAttribute(int *v, enum cudaDeviceAttr which, int d) {
    return attribute(v, which);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int d) {
    *p = (struct cudaDeviceProp){.major = cc() / 10,
                                 .minor = cc() % 10,
                                 .totalGlobalMem = MEMORY,
                                 .multiProcessorCount = 64,
                                 .warpSize = 32,
                                 .maxThreadsPerBlock = 1024,
                                 .maxThreadsPerMultiProcessor = 2048,
                                 .sharedMemPerBlock = 49152,
                                 .regsPerMultiprocessor = 65536,
                                 .maxThreadsDim = {1024, 1024, 64},
                                 .maxGridSize = {INT32_MAX, 65535, 65535}};
    return cuDeviceGetName(p->name, sizeof p->name, d);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    return cuMemGetInfo_v2(free, total);
}

cudaError_t cudaMalloc(void **p, size_t n) {
    return posix_memalign(p, 512, n) ? 2 : (memset(*p, 0, n), 0);
}

cudaError_t cudaHostAlloc(void **p, size_t n, unsigned flags) {
    return cudaMalloc(p, n);
}

cudaError_t cudaFree(void *p) {
    return cuMemFree_v2(p);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t n, enum cudaMemcpyKind k) {
    memmove(to, from, n);
    return 0;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t n, enum cudaMemcpyKind k,
                            cudaStream_t s) {
    memmove(to, from, n);
    return 0;
}

cudaError_t cudaMemsetAsync(void *p, int v, size_t n, cudaStream_t s) {
    memset(p, v, n);
    return 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus *status) {
    *status = 0;
    return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *g,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *n) {
    *status = 0;
    return 0;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) {
    *least = *most = 0;
    return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **f, unsigned v,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *r) {
    extern void *dlsym(void *, const char *);
    *f = dlsym(NULL, symbol);
    if (r) {
        *r = *f ? 0 : 1;
    }
    return 0;
}
