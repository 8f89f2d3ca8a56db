// A stand-in for the CUDA driver and CUPTI, to test the host's side of timing and profiling.
//
// Work runs when it is queued, on a made-up clock. Only the kernels `spin` and the bench's gate do
// anything; any other takes a fixed time. It says nothing about how a real device behaves.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define OK(name) int name() { return 0; }
#define AT(type, base, offset) (*(type*)((char*)(base) + (offset)))

typedef struct { const char* name; uint64_t ns, id; float *from, *to; } Work;
typedef struct { int count; Work work[64]; } Graph;
typedef struct { unsigned grid_block_shared[7]; void* stream; } Config;

enum { LAUNCH = 1, GRAPH_LAUNCH, BEGIN_CAPTURE, END_CAPTURE, NODE_CREATED = 13, NODE_CLONED = 20, RECORD_BYTES = 208 };
static const char* CALLS[] = {0, "cuLaunchKernelEx", "cuGraphLaunch", "cuStreamBeginCapture_v2", "cuStreamEndCapture"};

static int context;
static uint64_t device_ns, nodes;
static uint32_t correlation, ticket, *gate;
static Graph* capture;
static void* capturing_stream;

static void (*callback)(void*, uint32_t, uint32_t, void*);
static void (*lend)(char**, size_t*, size_t*), (*deliver)(void*, uint32_t, char*, size_t, size_t);
static int follows_calls, is_recording;
static char* buffer;
static size_t filled, capacity;

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

int cuptiActivityFlushAll() {
    char* full = buffer;
    size_t size = filled;
    buffer = 0, filled = 0;
    if (full) deliver(0, 0, full, capacity, size);
    return 0;
}

static void announce(int call, int is_exit) {
    uint64_t data[9] = {is_exit};
    AT(void*, data, 40) = &context, AT(uint32_t, data, 64) = is_exit ? correlation : ++correlation;
    if (follows_calls) callback(0, 1, call, data);
}

static void announce_node(int event, uint64_t node, uint64_t original) {
    uint64_t graph[7] = {0, 0, node, original}, resource[3] = {0, 0, (uint64_t)graph};
    if (follows_calls) callback(0, 3, event, resource);
}

// While the gate is closed, time on the host does not pass on the device.
static void catch_up(void) {
    if (!(gate && gate[0] != ticket) && device_ns < now()) device_ns = now();
}

static void run(Work work) {
    device_ns += work.ns;
    if (work.to) *work.to = *work.from;
    if (!is_recording) return;
    size_t max_records;
    if (filled + RECORD_BYTES > capacity) cuptiActivityFlushAll();
    if (!buffer) lend(&buffer, &capacity, &max_records);
    char* record = buffer + filled;
    filled += RECORD_BYTES;
    AT(uint32_t, record, 0) = 10, AT(uint64_t, record, 16) = device_ns - work.ns, AT(uint64_t, record, 24) = device_ns;
    AT(uint32_t, record, 48) = 7, AT(uint32_t, record, 92) = correlation;
    AT(const char*, record, 104) = work.name, AT(uint64_t, record, 144) = work.id;
}

int cuLaunchKernelEx(Config* config, const char* name, void** args) {
    Work work = {name, 1000};
    if (!strcmp(name, "spin")) work = (Work){name, AT(uint64_t, args[2], 0), 0, AT(float*, args[0], 0), AT(float*, args[1], 0)};
    // This puts the ridge of the roofline at a few operations per byte.
    if (!strcmp(name, "tokenspeed_bench_mma")) work.ns = 1000000;
    announce(LAUNCH, 0);
    if (capture && config->stream == capturing_stream) {
        announce_node(NODE_CREATED, work.id = ++nodes, 0);
        capture->work[capture->count++] = work;
    } else {
        catch_up(), run(work);
    }
    if (strstr(name, "gate")) gate = AT(uint32_t*, args[0], 0), ticket = AT(uint32_t, args[1], 0);
    announce(LAUNCH, 1);
    return 0;
}

int cuStreamSynchronize(void* stream) {
    if (gate && gate[0] != ticket) gate[1] = ticket;
    gate = 0;
    return capture && stream == capturing_stream ? 900 : 0;
}
int cuStreamIsCapturing(void* stream, int* status) { return *status = capture && stream == capturing_stream, 0; }
int cuCtxSynchronize() {
    while (getenv("STAND_IN_HANGS") && correlation > 0) sleep(1);
    return cuStreamSynchronize(0);
}

int cuStreamBeginCapture_v2(void* stream) {
    announce(BEGIN_CAPTURE, 0), capture = calloc(1, sizeof *capture), capturing_stream = stream, announce(BEGIN_CAPTURE, 1);
    return 0;
}
int cuStreamEndCapture(void* stream, Graph** graph) {
    announce(END_CAPTURE, 0), *graph = capture, capture = 0, announce(END_CAPTURE, 1);
    return 0;
}
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph) {
    for (Work* work = graph->work; work < graph->work + graph->count; work++->id = nodes)
        announce_node(NODE_CREATED, ++nodes, 0), announce_node(NODE_CLONED, nodes, work->id);
    return *executable = graph, 0;
}
int cuGraphLaunch(Graph* graph) {
    announce(GRAPH_LAUNCH, 0), catch_up();
    for (int i = 0; i < graph->count; ++i) run(graph->work[i]);
    return announce(GRAPH_LAUNCH, 1), 0;
}

int cuDeviceGetAttribute(int* value, int which) {
    enum { CLOCK_KHZ = 13, MAJOR = 75, MINOR = 76 };
    const int arch = getenv("STAND_IN_ARCH") ? atoi(getenv("STAND_IN_ARCH")) : 80;
    switch (which) {
        // At 1 GHz, a spin's cycles are nanoseconds.
        case CLOCK_KHZ: *value = 1000000; break;
        case MAJOR: *value = arch / 10; break;
        case MINOR: *value = arch % 10; break;
        default: *value = 128;
    }
    return 0;
}
int cuDriverGetVersion(int* version) { return *version = 12040, 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device) { return *device = 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "Stand-in"), 0; }
int cuDeviceTotalMem_v2(size_t* bytes) { return *bytes = 1 << 28, 0; }
int cuDevicePrimaryCtxRetain(void** out) { return *out = &context, 0; }
int cuCtxGetCurrent(void** out) { return *out = &context, 0; }
int cuGetErrorString(int code, const char** text) { return *text = "refused by the stand-in", 0; }
int cuGetErrorName(int code, const char** text) { return cuGetErrorString(code, text); }
int cuStreamCreate(void** stream) { return *stream = malloc(1), 0; }
int cuEventCreate(void** event) { return *event = malloc(8), 0; }
int cuEventRecord(uint64_t* event) { return catch_up(), *event = device_ns, 0; }
int cuEventElapsedTime(float* ms, uint64_t* start, uint64_t* end) { return *ms = (*end - *start) / 1e6, 0; }
int cuCtxRecordEvent(void* context, uint64_t* event) { return cuEventRecord(event); }
int cuModuleGetFunction(char** function, void* module, const char* name) { return *function = strdup(name), 0; }
int cuMemAlloc_v2(void** address, size_t bytes) { return *address = malloc(bytes), 0; }
int cuMemHostAlloc(void** address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }
int cuMemFree_v2(void* address) { return free(address), 0; }
int cuMemsetD8Async(void* to, uint8_t byte, size_t bytes) { return memset(to, byte, bytes), 0; }
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }
int cuMemcpyDtoDAsync_v2(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }
OK(cuInit) OK(cuCtxGetDevice) OK(cuCtxSetCurrent) OK(cuCtxPushCurrent_v2) OK(cuCtxPopCurrent_v2) OK(cuCtxWaitEvent)
OK(cuDevicePrimaryCtxRelease_v2) OK(cuStreamDestroy_v2) OK(cuEventDestroy_v2) OK(cuEventSynchronize) OK(cuMemFreeHost)
OK(cuModuleLoadData) OK(cuFuncGetAttribute) OK(cuFuncSetAttribute) OK(cuThreadExchangeStreamCaptureMode)
OK(cuDeviceGetPCIBusId) OK(cuStreamWaitEvent) OK(cuEventQuery) OK(cuGraphDestroy) OK(cuGraphExecDestroy)

int cuptiSubscribe(void** handle, void* function) { return *handle = callback = function, getenv("STAND_IN_HELD") ? 39 : 0; }
int cuptiGetVersion(uint32_t* version) { return *version = getenv("STAND_IN_CUPTI_12_3") ? 21 : 22, 0; }
int cuptiUnsubscribe() { return follows_calls = 0; }
int cuptiEnableCallback() { return follows_calls = 1, 0; }
int cuptiGetCallbackName(int domain, int id, const char** name) { return domain == 1 && id <= END_CAPTURE ? *name = CALLS[id], 0 : 1; }
int cuptiGetGraphNodeId(uint64_t node, uint64_t* id) { return *id = node, 0; }
int cuptiGetTimestamp(uint64_t* time) { return *time = now(), 0; }
int cuptiActivityRegisterCallbacks(void* request, void* complete) { return lend = request, deliver = complete, 0; }
int cuptiActivityEnable() { return is_recording = 1, 0; }
int cuptiActivityDisable() { return is_recording = 0; }
int cuptiActivityGetNextRecord(char* records, size_t size, char** record) {
    *record = *record ? *record + RECORD_BYTES : records;
    return *record >= records + size;
}
// Sampling is refused, unless it is to lose its samples: each launch then drops 7 and names none.
static uint64_t* sampling_data;
int cuptiPCSamplingEnable() { return getenv("STAND_IN_LOSES_SAMPLES") ? 0 : 35; }
int cuptiPCSamplingSetConfigurationAttribute(uint64_t* params) {
    for (uint64_t *setting = (uint64_t*)params[4], i = 0; i < params[3]; ++i, setting += 4)
        if ((uint32_t)setting[0] == 8) sampling_data = (uint64_t*)setting[1];
    return 0;
}
int cuptiPCSamplingStop() { return sampling_data[3] = 7, 0; }
OK(cuptiGetResultString) OK(cuptiActivityGetNumDroppedRecords) OK(cuptiPCSamplingDisable) OK(cuptiPCSamplingGetData)
OK(cuptiPCSamplingGetNumStallReasons) OK(cuptiPCSamplingGetStallReasons) OK(cuptiPCSamplingStart)
