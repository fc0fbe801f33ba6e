// A mock of NVIDIA's driver and of NCCL, with two H100s. Memory, graphs and f32 all-reduces work; kernels do nothing.
// It aborts at a call that the real libraries forbid, or could hang on. With MOCK_FAULT=graph the second GPU fails its
// third graph, with MOCK_FAULT=hang it hangs there, with MOCK_FAULT=sum all-reduces give wrong results, and with
// MOCK_FAULT=full another process holds the memory. With MOCK_FAULT=apart the GPUs cannot reach each other's memory.

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef uint64_t u64;
enum { GPUS = 2, MOST = 4096, F16 = 6, F32 = 7, BF16 = 9, INFO_LOG = 3, FAULT = 700, NO_PEER_ACCESS = 217, GRANULE = 2 << 20 };

typedef struct { u64 context; int rank, size, is_aborted; } Communicator;
typedef struct { Communicator *by; float *from, *to; u64 count; int type, is_in_graph; } Sum;
typedef struct { u64 context; int count; Sum sums[64]; } Graph;
typedef struct { u64 context; Graph *capture; int ends_with_sum; } Stream;
typedef struct { unsigned shape[8]; Stream *stream; void *attributes; } Launch;
typedef struct { char bytes[128]; } Id;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t news = PTHREAD_COND_INITIALIZER;
static struct { u64 context, start, length; } allocations[MOST];
static Sum posted[GPUS];
static int allocated, waiting, rounds, sums_in_graphs, is_broken;
static __thread u64 context;
static __thread int is_capturing, graphs_run;

#define NEED(rule) ((rule) || (fprintf(stderr, "mock: %s needs %s\n", __func__, #rule), abort(), 0))
#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))
#define DONE(name) int name() { return 0; }
#define UNUSED(name) int name() { return 999; }
DONE(cuInit) DONE(cuFuncSetAttribute) DONE(cuStreamDestroy_v2) DONE(cuModuleUnload) DONE(cuDevicePrimaryCtxRelease_v2)
DONE(cuMemRelease) DONE(cuMemAddressFree) DONE(cuGraphDestroy) DONE(cuGraphExecDestroy) DONE(cuThreadExchangeStreamCaptureMode)
UNUSED(cuLinkCreate_v2) UNUSED(cuEventRecord) UNUSED(cuEventElapsedTime) UNUSED(cuEventSynchronize)
UNUSED(cuStreamGetCaptureInfo)

__attribute__((destructor)) static void report(void) { fprintf(stderr, "mock: %d sums in graphs\n", sums_in_graphs); }

static int has_fault(const char *name) { return getenv("MOCK_FAULT") && !strcmp(getenv("MOCK_FAULT"), name); }

static int is_own(const void *start, u64 length) {
    for (int i = 0; i < MOST; i++) {
        u64 offset = (u64)start - allocations[i].start;
        if (offset < allocations[i].length) return allocations[i].context == context && offset + length <= allocations[i].length;
    }
    return 0;
}

// A call that may synchronise with every GPU of the process must not be made while one of them waits in an all-reduce.
static int may_wait(void) { return context && !is_capturing && (!waiting || is_broken); }

int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = GPUS; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "Mock H100"); return 0; }
int cuDeviceTotalMem_v2(u64 *bytes) { *bytes = 80ull << 30; return 0; }
int cuMemGetInfo_v2(u64 *free, u64 *total) { *free = has_fault("full") ? 5e8 : 8e10; return !NEED(context) + cuDeviceTotalMem_v2(total); }
int cuDeviceGetAttribute(int *value, int attribute) {
    static const int values[128] = {[16] = 132, [38] = 50 << 20, [75] = 9, [81] = 233472, [97] = 232448};
    *value = values[attribute];
    return 0;
}
int cuDevicePrimaryCtxRetain(u64 *retained, int device) { *retained = 1 + device; return 0; }
int cuCtxGetCurrent(u64 *current) { *current = context; return 0; }
int cuCtxSetCurrent(u64 current) { context = current; return 0; }

int cuMemAlloc_v2(u64 *address, u64 length) {
    int index = __atomic_fetch_add(&allocated, 1, __ATOMIC_SEQ_CST);
    NEED(may_wait() && length > 0 && index < MOST);
    allocations[index].start = *address = (u64)malloc(length);
    allocations[index].context = context;
    __atomic_store_n(&allocations[index].length, length, __ATOMIC_SEQ_CST);
    return 0;
}
int cuMemHostAlloc(void **address, u64 length, unsigned flags) {
    NEED(may_wait());
    *address = malloc(length);
    return 0;
}
int cuMemFreeHost(void *address) {
    NEED(may_wait());
    free(address);
    return 0;
}
int cuEventCreate(void **event, unsigned flags) { return 0; }
int cuEventDestroy_v2(void *event) { return 0; }
int cuMemFree_v2(u64 address) {
    NEED(may_wait() && is_own((void *)address, 1));
    for (int i = 0; i < MOST; i++) if (allocations[i].start == address) allocations[i].length = 0;
    return 0;
}

// Virtual memory, of which a handle is the GPU that holds it, plus one.
typedef struct { int type, id; } Location;
typedef struct { int type, export; Location location; } Properties;
typedef struct { Location location; int flags; } Access;
int cuMemGetAllocationGranularity(u64 *granule, const Properties *wanted) {
    *granule = GRANULE;
    return !NEED(wanted->type == 1 && wanted->location.type == 1 && wanted->location.id < GPUS);
}
int cuMemAddressReserve(void **start, u64 length) { *start = aligned_alloc(GRANULE, length); return !NEED(length % GRANULE == 0); }
int cuMemCreate(u64 *handle, u64 length, const Properties *wanted) {
    *handle = 1 + wanted->location.id;
    return !NEED(may_wait() && length % GRANULE == 0 && *handle == context);
}
int cuMemMap(u64 start, u64 length, u64 offset, u64 handle) {
    int index = __atomic_fetch_add(&allocated, 1, __ATOMIC_SEQ_CST);
    NEED(start % GRANULE == 0 && offset == 0 && index < MOST);
    allocations[index].start = start, allocations[index].context = handle, allocations[index].length = length;
    return 0;
}
int cuMemSetAccess(void *start, u64 length, const Access *access, u64 count) {
    NEED(is_own(start, length));
    for (u64 i = 0; i < count; i++) NEED(access[i].location.type == 1 && access[i].location.id == i && access[i].flags == 3);
    return count > 1 && has_fault("apart") ? NO_PEER_ACCESS : 0;
}
int cuMemUnmap(u64 start, u64 length) {
    NEED(may_wait());
    for (int i = 0; i < MOST; i++) if (allocations[i].start == start && allocations[i].length == length) return allocations[i].length = 0;
    return !NEED(!"a mapped range");
}

int cuStreamCreate(Stream **stream) { *stream = NEW(Stream, context); return 0; }
int cuStreamSynchronize(Stream *stream) { return !NEED(stream->context == context && !stream->capture); }
int cuMemsetD8Async(void *to, char byte, u64 length, Stream *stream) {
    NEED(is_own(to, length));
    memset(to, byte, length);
    return cuStreamSynchronize(stream);
}
int cuMemcpyHtoDAsync_v2(void *to, void *from, u64 length, Stream *stream) {
    NEED(is_own(to, length));
    memcpy(to, from, length);
    return cuStreamSynchronize(stream);
}
int cuMemcpyDtoDAsync_v2(void *to, void *from, u64 length, Stream *stream) {
    NEED(is_own(to, length) && is_own(from, length));
    memcpy(to, from, length);
    return cuStreamSynchronize(stream);
}
int cuMemcpyDtoHAsync_v2(void *to, void *from, u64 length, Stream *stream) {
    NEED(is_own(from, length));
    memcpy(to, from, length);
    return cuStreamSynchronize(stream);
}

// The handles of a module and its functions are just the context that they were loaded in.
int cuModuleLoadDataEx(u64 *module, const char *ptx, int count, const int *options, char **values) {
    NEED(may_wait() && options[0] == INFO_LOG);
    strcpy(values[0], "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\nUsed 168 registers\n");
    *module = context;
    return 0;
}
int cuModuleGetFunction(u64 *function, u64 module) { *function = module; return !NEED(module == context); }
int cuOccupancyMaxActiveClusters(int *clusters) { *clusters = 16; return 0; }
int cuTensorMapEncodeTiled(void *map, int type, int rank, void *start, u64 *sizes, u64 *strides) {
    u64 last = rank > 1 ? strides[rank - 2] * (sizes[rank - 1] - 1) : 0;
    // The last axis of a ragged map wraps around, and so takes the bias off the axis before it.
    if (rank == 4 && sizes[3] > 1 << 30) last += strides[1] * (sizes[2] - 1);
    NEED((u64)start % 16 == 0 && is_own(start, last + 1));
    for (int axis = 0; axis < rank; axis++) NEED(sizes[axis] > 0 && (axis == 0 || strides[axis - 1] % 16 == 0));
    return 0;
}

// The only attribute is programmatic dependent launch, whose edge in a graph must come from a kernel.
int cuLaunchKernelEx(const Launch *config, u64 function) {
    NEED(function == context && config->stream->context == context);
    NEED(!(config->attributes && config->stream->ends_with_sum));
    return config->stream->ends_with_sum = 0;
}

static void run(Sum sum) {
    Communicator *by = sum.by;
    pthread_mutex_lock(&lock);
    int round = rounds;
    posted[by->rank] = sum;
    sums_in_graphs += sum.is_in_graph;
    if (++waiting == by->size) {
        for (Sum *each = posted; each < posted + by->size; each++) {
            NEED(each->count == sum.count && each->type == sum.type && each->is_in_graph == sum.is_in_graph);
            for (u64 i = 0; i < sum.count && sum.type == F32; i++) each->to[i] = posted[0].from[i] + (by->size > 1 ? posted[1].from[i] : 0);
            each->to[0] += has_fault("sum");
        }
        waiting = 0, rounds++;
        pthread_cond_broadcast(&news);
    }
    while (round == rounds && !by->is_aborted) pthread_cond_wait(&news, &lock);
    pthread_mutex_unlock(&lock);
}

int cuStreamBeginCapture_v2(Stream *stream) {
    cuStreamSynchronize(stream);
    *stream = (Stream){context, NEW(Graph, context)};
    is_capturing = 1;
    return 0;
}
int cuStreamEndCapture(Stream *stream, Graph **graph) {
    *graph = stream->capture;
    *stream = (Stream){context};
    return is_capturing = 0;
}
int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph) { *executable = graph; return !NEED(may_wait()); }
int cuGraphLaunch(Graph *graph, Stream *stream) {
    NEED(graph->context == context && stream->context == context);
    if (context == 2 && ++graphs_run == 3 && has_fault("graph")) return is_broken = FAULT;
    while (graphs_run == 3 && has_fault("hang")) is_broken = FAULT, pause();
    for (int i = 0; i < graph->count; i++) run(graph->sums[i]);
    return 0;
}

int ncclGetVersion(int *version) { *version = 22700; return 0; }
const char *ncclGetErrorString() { return "mock"; }
const char *ncclGetLastError() { return ""; }
int ncclGetUniqueId(Id *id) { memset(id, 'x', sizeof(Id)); return 0; }
int ncclCommInitRank(Communicator **made, int size, Id id, int rank) {
    NEED(id.bytes[0] == 'x' && id.bytes[127] == 'x' && rank < size && context == 1u + rank);
    *made = NEW(Communicator, context, rank, size);
    return 0;
}
int ncclAllReduce(float *from, float *to, u64 count, int type, int op, Communicator *by, Stream *stream) {
    u64 length = count * (type == F32 ? 4 : 2);
    NEED(op == 0 && (type == F16 || type == F32 || type == BF16) && is_own(from, length) && is_own(to, length));
    NEED(by->context == context && stream->context == context);
    Sum sum = {by, from, to, count, type, stream->capture != NULL};
    if (stream->capture) stream->capture->sums[stream->capture->count++] = sum; else run(sum);
    stream->ends_with_sum = 1;
    return 0;
}
int ncclCommAbort(Communicator *communicator) {
    pthread_mutex_lock(&lock);
    NEED(!communicator->is_aborted++);
    pthread_cond_broadcast(&news);
    return pthread_mutex_unlock(&lock);
}
