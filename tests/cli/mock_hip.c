// A mock of the HIP runtime, with two GPUs. Memory and graphs work, and code objects are read; kernels do nothing.
// It aborts at a call that the real runtime forbids. MOCK_ARCH, MOCK_NAME, MOCK_CUS and MOCK_VERSION describe the GPUs
// and the runtime. The call that MOCK_FAULT names fails. Each process adds its command line to the file MOCK_LOG.

#include <elf.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t u64;
enum { GPUS = 2, MOST = 1 << 16, NO_BINARY = 209, NOT_FOUND = 500, FAULT = 719, CODE_OBJECT_V5 = 3 };

typedef struct { int gpu; char *image; } Module;
typedef struct { uint32_t shared_bytes, private_bytes, argument_bytes; } Descriptor;
typedef struct { int gpu; Descriptor descriptor; } Function;
typedef struct { int gpu, launches; } Graph;
typedef struct { int gpu; Graph *capture; } Stream;
typedef struct { int gpu, is_recorded; } Event;

// Each arch, with the number that its code objects carry, its LDS in KiB and its warp size.
typedef struct { const char *name; unsigned machine, shared, lanes; } Arch;
static const Arch ARCHS[] = {
    {"gfx90a", 0x3f, 64, 64},  {"gfx942", 0x4c, 64, 64},  {"gfx950", 0x4f, 160, 64}, {"gfx1100", 0x41, 64, 32},
    {"gfx1150", 0x43, 64, 32}, {"gfx1151", 0x4a, 64, 32}, {"gfx1201", 0x4e, 64, 32}, {"gfx1250", 0x49, 320, 32},
    {"gfx908", 0x30, 64, 64},
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct { int gpu; u64 start, length; } allocations[MOST];
static int allocated;
static _Atomic int launches, replayed;
static __thread int gpu, is_capturing;

#define NEED(rule) ((rule) || (fprintf(stderr, "mock: %s needs %s\n", __func__, #rule), abort(), 0))
#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))
#define MAY_FAIL if (!strcmp(setting("MOCK_FAULT", ""), __func__)) return FAULT
#define FREES(name) int name(void *object) { free(object); return 0; }
FREES(hipHostFree) FREES(hipStreamDestroy) FREES(hipEventDestroy) FREES(hipGraphDestroy) FREES(hipGraphExecDestroy)

__attribute__((destructor)) static void report(void) { fprintf(stderr, "mock: %d launches, %d in graphs\n", launches, replayed); }

static const char *setting(const char *name, const char *usual) { return getenv(name) ? getenv(name) : usual; }

static const Arch *arch(void) {
    for (const Arch *each = ARCHS; NEED(each < ARCHS + sizeof ARCHS / sizeof *ARCHS); each++)
        if (!strcmp(each->name, setting("MOCK_ARCH", "gfx942"))) return each;
    return NULL;
}

static int is_own(const void *start, u64 length) {
    int found = 0;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < allocated; i++) {
        u64 offset = (u64)start - allocations[i].start;
        found |= offset < allocations[i].length && allocations[i].gpu == gpu && offset + length <= allocations[i].length;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

int hipInit(unsigned flags) {
    if (!getenv("MOCK_LOG")) return 0;
    FILE *words = fopen("/proc/self/cmdline", "r"), *log = fopen(getenv("MOCK_LOG"), "a");
    for (int byte; (byte = fgetc(words)) != EOF;) fputc(byte ? byte : ' ', log);
    fputc('\n', log);
    return fclose(words) | fclose(log);
}
const char *hipGetErrorName(int status) { return status == NO_BINARY ? "hipErrorNoBinaryForGpu" : "hipErrorLaunchFailure"; }
const char *hipGetErrorString(int status) { return "mock"; }
int hipRuntimeGetVersion(int *version) { *version = atoi(setting("MOCK_VERSION", "70253211")); return 0; }
int hipGetDeviceCount(int *count) { *count = GPUS; return 0; }
int hipGetDevice(int *ordinal) { *ordinal = gpu; return 0; }
int hipSetDevice(int ordinal) { gpu = ordinal; return !NEED(ordinal >= 0 && ordinal < GPUS); }
int hipMemGetInfo(u64 *free, u64 *total) { *free = *total = 192ull << 30; return 0; }
int hipGetDevicePropertiesR0600(char *properties, int ordinal) {
    memset(properties, 0, 1472);
    strcpy(properties, setting("MOCK_NAME", "AMD Instinct MI300X"));
    sprintf(properties + 1160, "%s:sramecc+:xnack-", arch()->name);
    *(u64 *)(properties + 288) = 192ull << 30;
    *(int *)(properties + 388) = atoi(setting("MOCK_CUS", "304"));
    *(int *)(properties + 616) = 4 << 20;
    return !NEED(ordinal < GPUS);
}

int hipMalloc(u64 *address, u64 length) {
    pthread_mutex_lock(&lock);
    NEED(!is_capturing && length > 0 && allocated < MOST);
    allocations[allocated].start = *address = (u64)aligned_alloc(256, (length + 255) / 256 * 256);
    allocations[allocated].gpu = gpu, allocations[allocated++].length = length;
    memset((void *)*address, 0, length);
    return pthread_mutex_unlock(&lock);
}
int hipFree(void *address) {
    NEED(!is_capturing && is_own(address, 1));
    pthread_mutex_lock(&lock);
    for (int i = 0; i < allocated; i++) if (allocations[i].start == (u64)address) allocations[i] = allocations[--allocated];
    free(address);
    return pthread_mutex_unlock(&lock);
}
int hipHostMalloc(void **address, u64 length, unsigned flags) { *address = malloc(length); return !NEED(!is_capturing); }

int hipStreamCreateWithFlags(Stream **stream, unsigned flags) { *stream = NEW(Stream, gpu); return 0; }
int hipStreamSynchronize(Stream *stream) { return !NEED(stream->gpu == gpu && !stream->capture); }
int hipMemsetD8Async(void *to, char byte, u64 length, Stream *stream) {
    NEED(is_own(to, length));
    memset(to, byte, length);
    return hipStreamSynchronize(stream);
}
static int copy(void *to, void *from, u64 length, Stream *stream) { memcpy(to, from, length); return hipStreamSynchronize(stream); }
int hipMemcpyHtoDAsync(void *to, void *from, u64 length, Stream *stream) { NEED(is_own(to, length)); return copy(to, from, length, stream); }
int hipMemcpyDtoHAsync(void *to, void *from, u64 length, Stream *stream) { NEED(is_own(from, length)); return copy(to, from, length, stream); }
int hipMemcpyDtoDAsync(void *to, void *from, u64 length, Stream *stream) {
    NEED(is_own(to, length) && is_own(from, length));
    return copy(to, from, length, stream);
}

int hipEventCreateWithFlags(Event **event, unsigned flags) { *event = NEW(Event, gpu); return 0; }
int hipEventRecord(Event *event, Stream *stream) { event->is_recorded = 1; return !NEED(event->gpu == stream->gpu); }
int hipEventSynchronize(Event *event) { return !NEED(event->is_recorded && !is_capturing); }
int hipEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    *milliseconds = 1;
    return !NEED(start->is_recorded && end->is_recorded);
}

// A code object must be linked, of version 5, and for this arch. Its section headers come last.
int hipModuleLoadData(Module **module, const Elf64_Ehdr *image) {
    MAY_FAIL;
    NEED(!is_capturing && !memcmp(image->e_ident, ELFMAG, SELFMAG) && image->e_ident[EI_ABIVERSION] == CODE_OBJECT_V5);
    if (image->e_machine != EM_AMDGPU || image->e_type != ET_DYN || (image->e_flags & 0xff) != arch()->machine) return NO_BINARY;
    u64 length = image->e_shoff + image->e_shnum * sizeof(Elf64_Shdr);
    *module = NEW(Module, gpu, memcpy(malloc(length), image, length));
    return 0;
}
int hipModuleUnload(Module *module) { free(module->image), free(module); return 0; }

// A kernel is found by its descriptor, which is the dynamic symbol NAME.kd.
int hipModuleGetFunction(Function **function, Module *module, const char *name) {
    char *image = module->image;
    Elf64_Shdr *sections = (void *)(image + ((Elf64_Ehdr *)image)->e_shoff);
    NEED(module->gpu == gpu);
    for (Elf64_Shdr *table = sections; table < sections + ((Elf64_Ehdr *)image)->e_shnum; table++) {
        for (u64 at = 0; table->sh_type == SHT_DYNSYM && at < table->sh_size; at += sizeof(Elf64_Sym)) {
            Elf64_Sym *symbol = (void *)(image + table->sh_offset + at);
            char *own = image + sections[table->sh_link].sh_offset + symbol->st_name;
            if (strncmp(own, name, strlen(name)) || strcmp(own + strlen(name), ".kd")) continue;
            Elf64_Shdr *home = sections + symbol->st_shndx;
            *function = NEW(Function, gpu, *(Descriptor *)(image + home->sh_offset + symbol->st_value - home->sh_addr));
            return 0;
        }
    }
    return NOT_FOUND;
}

// The arguments come packed, and must be as long as the code object says, so it has no hidden ones.
int hipModuleLaunchKernel(Function *function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                          unsigned block_z, unsigned shared_bytes, Stream *stream, void **parameters, void **extra) {
    MAY_FAIL;
    NEED(function->gpu == gpu && stream->gpu == gpu);
    NEED(blocks > 0 && (u64)blocks * threads <= UINT32_MAX && grid_y * grid_z * block_y * block_z == 1);
    NEED(threads > 0 && threads <= 1024 && threads % arch()->lanes == 0);
    NEED(shared_bytes + function->descriptor.shared_bytes <= arch()->shared << 10);
    NEED(!parameters && extra[0] == (void *)1 && extra[2] == (void *)2 && extra[4] == (void *)3);
    NEED(*(u64 *)extra[3] == function->descriptor.argument_bytes);
    if (stream->capture) stream->capture->launches++; else launches++;
    return 0;
}

int hipThreadExchangeStreamCaptureMode(unsigned *mode) { return 0; }
int hipStreamGetCaptureInfo(Stream *stream, unsigned *status, u64 *id) { *status = stream->capture != NULL; return 0; }
int hipStreamBeginCapture(Stream *stream, unsigned mode) {
    hipStreamSynchronize(stream);
    stream->capture = NEW(Graph, gpu);
    is_capturing = 1;
    return 0;
}
int hipStreamEndCapture(Stream *stream, Graph **graph) {
    NEED(is_capturing && stream->capture);
    *graph = stream->capture, stream->capture = NULL;
    return is_capturing = 0;
}
int hipGraphInstantiateWithFlags(Graph **executable, Graph *graph, u64 flags) {
    *executable = NEW(Graph, graph->gpu, graph->launches);
    return !NEED(!is_capturing);
}
int hipGraphLaunch(Graph *graph, Stream *stream) {
    MAY_FAIL;
    NEED(graph->gpu == gpu && stream->gpu == gpu && !stream->capture);
    launches += graph->launches, replayed += graph->launches;
    return 0;
}
