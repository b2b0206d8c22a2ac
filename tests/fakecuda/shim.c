/* A CUDA runtime without a GPU. Device memory is host memory, a launch is only counted, and an
   assert is sticky and surfaces at the next wait. kernels.py computes the values.
   Each function declares its parameters only up to the last one that it reads. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MEMORY (16ul << 30)
#define VERSION 13000
#define NOTHING(name) int name(void) { return 0; }

/* What Python reads and sets. */

long fake_launches, fake_copies, fake_syncs, fake_strays;
int fake_pending; /* a kernel has asserted, and nobody has waited for it yet */
void (*fake_on_sync)(void);

static int is_used, sticky_error, is_capturing, is_capture_invalid;
static double busy_until; /* work that is recorded before this time is unfinished until then */
static __thread int device, last_error, wrapped_depth;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

void fake_expect(int change) { wrapped_depth += change; }
void fake_stall(double seconds) { busy_until = now() + seconds; }

static int new_handle(void **handle) {
  static long last = 0x1000;
  *handle = (void *)__sync_add_and_fetch(&last, 16);
  return 0;
}

/* Errors. As in CUDA, a child that was forked after the first allocation can use no device. */

static int fail(int code) { return last_error = code; }
static void in_child(void) { if (is_used) sticky_error = cudaErrorInitializationError; }
__attribute__((constructor)) static void start(void) { pthread_atfork(0, 0, in_child); }

int cudaPeekAtLastError(void) { return sticky_error ? sticky_error : last_error; }
int cudaGetLastError(void) {
  int error = cudaPeekAtLastError();
  last_error = 0;
  return error;
}

/* Launches and waits. */

int cudaDeviceSynchronize(void) {
  if (is_capturing) {
    is_capture_invalid = 1;
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  fake_syncs++;
  if (fake_on_sync) fake_on_sync();
  while (now() < busy_until) usleep(10000);
  if (fake_pending) sticky_error = cudaErrorAssert;
  return sticky_error ? fail(sticky_error) : 0;
}
int cudaStreamSynchronize(void) { return cudaDeviceSynchronize(); }
int cudaEventSynchronize(void) { return cudaDeviceSynchronize(); }

int cudaLaunchKernel(const void *kernel) {
  __sync_fetch_and_add(&fake_launches, 1);
  if (!wrapped_depth) {
    Dl_info info = {0};
    dladdr(kernel, &info);
    fake_strays++;
    fprintf(stderr, "fakecuda: nothing computes the kernel %.150s\n", info.dli_sname ?: "?");
  }
  return sticky_error;
}
int __cudaLaunchKernel(const void *kernel) { return cudaLaunchKernel(kernel); }
int cudaLaunchKernelExC(void *config, const void *kernel) { return cudaLaunchKernel(kernel); }
int __cudaGetKernel(void **out, void *kernel) { *out = kernel; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 4; return 0; }
int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
  *out = (struct cudaFuncAttributes){
      .ptxVersion = 80, .binaryVersion = 80, .maxThreadsPerBlock = 1024, .numRegs = 32};
  return 0;
}
NOTHING(__cudaPushCallConfiguration) NOTHING(__cudaPopCallConfiguration)
NOTHING(cudaFuncSetAttribute) NOTHING(cudaProfilerStart) NOTHING(cudaProfilerStop)

/* Devices, which have the properties of an A100. */

static int device_count(void) { return atoi(getenv("FAKECUDA_DEVICES") ?: "1"); }

int cudaGetDeviceCount(int *count) { *count = device_count(); return 0; }
int cudaGetDevice(int *index) { *index = device; return 0; }
int cudaSetDevice(int index) {
  if (index >= device_count()) return fail(cudaErrorInvalidDevice);
  device = index;
  return 0;
}
int cudaDeviceCanAccessPeer(int *can) { *can = 0; return 0; }
int cudaDeviceGetAttribute(int *value, int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: *value = 8; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMultiProcessorCount: *value = 108; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrMaxGridDimX: *value = 2147483647; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = 49152; break;
    default: *value = 1024;
  }
  return 0;
}
int cudaGetDeviceProperties(struct cudaDeviceProp *out) {
  *out = (struct cudaDeviceProp){
      .name = "fakecuda", .major = 8, .multiProcessorCount = 108, .warpSize = 32,
      .totalGlobalMem = MEMORY, .l2CacheSize = 40 << 20,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 166912,
      .sharedMemPerMultiprocessor = 166912};
  return 0;
}

/* The driver. Any entry point that is missing here does nothing. */

int cudaDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = VERSION; return 0; }
int cuCtxGetCurrent(void **context) { *context = (void *)16; return 0; }
int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = 1;
  return 0;
}
int cudaGetDriverEntryPointByVersion(
    const char *name, void **function, unsigned version, unsigned long long flags, int *status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void *)cudaProfilerStart;
  if (status) *status = 0;
  return 0;
}

/* Memory. */

int cudaMalloc(void **out, size_t size) {
  is_used = 1;
  return posix_memalign(out, 512, size ?: 1) ? fail(cudaErrorMemoryAllocation) : 0;
}
int cudaHostAlloc(void **out, size_t size) { return cudaMalloc(out, size); }
int cudaFree(void *memory) { free(memory); return 0; }
int cudaFreeHost(void *memory) { return cudaFree(memory); }
int cudaMemGetInfo(size_t *unused, size_t *total) { *unused = *total = MEMORY; return 0; }
int cudaMemcpyAsync(void *to, void *from, size_t size) {
  fake_copies++;
  memmove(to, from, size);
  return sticky_error;
}
int cudaMemcpy(void *to, void *from, size_t size) {
  cudaMemcpyAsync(to, from, size);
  return cudaDeviceSynchronize();
}
int cudaMemcpyPeerAsync(void *to, int to_device, void *from, int from_device, size_t size) {
  return cudaMemcpyAsync(to, from, size);
}
int cudaMemset(void *to, int value, size_t size) { memset(to, value, size); return sticky_error; }
int cudaMemsetAsync(void *to, int value, size_t size) { return cudaMemset(to, value, size); }
int cudaPointerGetAttributes(struct cudaPointerAttributes *out) {
  memset(out, 0, sizeof *out);
  return 0;
}
NOTHING(cudaHostRegister) NOTHING(cudaHostUnregister)

/* Streams and events. An event is the time at which it completes. */

int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0; *most = -3; return 0; }
int cudaStreamCreate(void **stream) { return new_handle(stream); }
int cudaStreamCreateWithFlags(void **stream) { return new_handle(stream); }
int cudaStreamCreateWithPriority(void **stream) { return new_handle(stream); }
int cudaStreamGetPriority(void *stream, int *priority) { *priority = 0; return 0; }
NOTHING(cudaStreamWaitEvent) NOTHING(cudaStreamQuery) NOTHING(cudaStreamDestroy)

int cudaEventCreate(double **event) { *event = calloc(1, sizeof **event); return 0; }
int cudaEventCreateWithFlags(double **event) { return cudaEventCreate(event); }
int cudaEventDestroy(double *event) { free(event); return 0; }
int cudaEventRecord(double *event) { *event = busy_until; return sticky_error; }
int cudaEventRecordWithFlags(double *event) { return cudaEventRecord(event); }
int cudaEventQuery(double *event) { return now() < *event ? cudaErrorNotReady : 0; }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 0; return 0; }

/* Graphs. Kernels run as they are captured, and a replay does nothing. */

int cudaStreamBeginCapture(void) {
  is_capturing = 1;
  is_capture_invalid = 0;
  return 0;
}
int cudaStreamEndCapture(void *stream, void **graph) {
  is_capturing = 0;
  new_handle(graph);
  return is_capture_invalid ? fail(cudaErrorStreamCaptureInvalidated) : 0;
}
int cudaStreamIsCapturing(void *stream, int *status) { *status = is_capturing; return 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id, void **graph) {
  *status = is_capturing;
  if (id) *id = 1;
  if (graph) *graph = (void *)16;
  return 0;
}
int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = 1; return 0; }
int cudaGraphInstantiateWithFlags(void **executable) { return new_handle(executable); }
NOTHING(cudaThreadExchangeStreamCaptureMode) NOTHING(cudaGraphLaunch) NOTHING(cudaGraphDestroy)
NOTHING(cudaGraphExecDestroy) NOTHING(cudaUserObjectCreate) NOTHING(cudaGraphRetainUserObject)

/* NCCL moves no data. That is enough for ProcessGroupNCCL, its watchdog and its flight recorder. */

int ncclGetUniqueId(void *id) { memset(id, 1, 128); return 0; }
int ncclCommInitRank(void **communicator) { return new_handle(communicator); }
int ncclCommInitRankConfig(void **communicator) { return new_handle(communicator); }
int ncclCommGetAsyncError(void *communicator, int *error) { *error = 0; return 0; }
NOTHING(ncclAllGather) NOTHING(ncclAllReduce) NOTHING(ncclAlltoAll) NOTHING(ncclBcast)
NOTHING(ncclBroadcast) NOTHING(ncclGather) NOTHING(ncclReduce) NOTHING(ncclReduceScatter)
NOTHING(ncclSend) NOTHING(ncclRecv) NOTHING(ncclGroupStart) NOTHING(ncclGroupEnd)
NOTHING(ncclCommAbort) NOTHING(ncclCommDestroy) NOTHING(ncclCommFinalize)
NOTHING(ncclCommCount) NOTHING(ncclCommUserRank)
