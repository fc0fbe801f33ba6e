// A stand-in for NVIDIA's driver, with two H100s that run nothing. It notes what a launch is given, and fails the calls
// that the real one forbids while a stream is captured.

#include <stdint.h>
#include <string.h>

typedef uint64_t u64;
enum { RELAXED = 2, FORBIDDEN = 900, OWN_STREAM = 7 };

// The test sets these.
u64 capture, parameter_count;
// And reads these.
u64 launches, launch_stream, launch_context, parameters[32], filled, filled_on, waits;

static __thread u64 context;
static __thread int mode;
static u64 next_address = 1 << 20;

static int unsafe_call(void) { return capture && mode != RELAXED ? FORBIDDEN : 0; }

#define DONE(name) int name() { return 0; }
#define UNUSED(name) int name() { return 999; }
DONE(cuInit) DONE(cuFuncSetAttribute) DONE(cuModuleGetFunction) DONE(cuStreamDestroy_v2) DONE(cuModuleUnload)
DONE(cuDevicePrimaryCtxRelease_v2)
UNUSED(cuMemcpyDtoDAsync_v2) UNUSED(cuMemHostAlloc) UNUSED(cuMemFreeHost) UNUSED(cuEventSynchronize)
UNUSED(cuMemcpyHtoDAsync_v2) UNUSED(cuMemcpyDtoHAsync_v2) UNUSED(cuEventCreate) UNUSED(cuEventRecord) UNUSED(cuMemGetInfo_v2)
UNUSED(cuEventElapsedTime) UNUSED(cuEventDestroy_v2) UNUSED(cuStreamBeginCapture_v2) UNUSED(cuStreamEndCapture)
UNUSED(cuGraphInstantiateWithFlags) UNUSED(cuGraphDestroy) UNUSED(cuGraphLaunch) UNUSED(cuGraphExecDestroy)

int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "NVIDIA H100 80GB HBM3"); return 0; }
int cuDeviceTotalMem_v2(u64 *bytes) { *bytes = 80ull << 30; return 0; }
int cuDeviceGetAttribute(int *value, int attribute) {
    static const int values[128] = {[16] = 132, [38] = 50 << 20, [75] = 9, [81] = 233472, [97] = 232448};
    *value = values[attribute];
    return 0;
}

int cuDevicePrimaryCtxRetain(u64 *retained, int device) { *retained = 100 + device; return 0; }
int cuCtxGetCurrent(u64 *current) { *current = context; return 0; }
int cuCtxSetCurrent(u64 current) { context = current; return 0; }
int cuThreadExchangeStreamCaptureMode(int *other) { int old = mode; mode = *other; *other = old; return 0; }
int cuStreamGetCaptureInfo(u64 stream, int *status, u64 *id) { *status = capture != 0; *id = capture; return 0; }

int cuStreamCreate(u64 *stream) { *stream = OWN_STREAM; return 0; }
int cuStreamSynchronize(u64 stream) { waits++; return unsafe_call(); }
int cuMemAlloc_v2(u64 *address) { *address = next_address += 512; return unsafe_call(); }
int cuMemFree_v2() { return unsafe_call(); }
int cuMemsetD8Async(u64 to, char byte, u64 count, u64 stream) { filled = to; filled_on = stream; return 0; }
int cuModuleLoadDataEx() { return unsafe_call(); }
int cuOccupancyMaxActiveClusters(int *clusters) { *clusters = 66; return 0; }
int cuTensorMapEncodeTiled(u64 *map, int type, int rank, u64 address) { *map = address; return 0; }
int cuTensorMapReplaceAddress(u64 *map, u64 address) { *map = address; return 0; }

int cuLaunchKernelEx(const u64 *config, u64 function, void **given) {
    launches++;
    launch_stream = config[4];
    launch_context = context;
    for (u64 i = 0; i < parameter_count; i++) memcpy(&parameters[i], given[i], 8);
    return 0;
}
