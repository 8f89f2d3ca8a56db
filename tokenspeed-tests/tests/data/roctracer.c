// A stand-in for libroctracer64. With -DAMD_HEADERS and their include path, it also checks its own
// layouts against AMD's.
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint32_t domain, kind, op;
    uint64_t correlation_id, begin_ns, end_ns;
    int device_id;
    uint64_t queue_id;
    const char* kernel_name;
} Record;

typedef struct {
    uint32_t mode;
    size_t buffer_size;
    void *alloc_fun, *alloc_arg;
    void (*buffer_callback_fun)(const Record*, const Record*, void*);
    void* buffer_callback_arg;
} Properties;

typedef struct {
    uint64_t correlation_id;
    uint32_t phase;
} ApiData;

enum { HIP_OPS = 2, HIP_API = 3, DISPATCH = 0 };

#ifdef AMD_HEADERS
#include <roctracer/roctracer_hip.h>
#define SAME(ours, theirs, field) static_assert(offsetof(ours, field) == offsetof(theirs, field), #field);
SAME(Record, roctracer_record_t, op)
SAME(Record, roctracer_record_t, correlation_id)
SAME(Record, roctracer_record_t, begin_ns)
SAME(Record, roctracer_record_t, end_ns)
SAME(Record, roctracer_record_t, device_id)
SAME(Record, roctracer_record_t, queue_id)
SAME(Record, roctracer_record_t, kernel_name)
SAME(Properties, roctracer_properties_t, buffer_size)
SAME(Properties, roctracer_properties_t, buffer_callback_fun)
SAME(ApiData, hip_api_data_t, phase)
static_assert(sizeof(Record) == sizeof(roctracer_record_t) && sizeof(Properties) == sizeof(roctracer_properties_t), "");
static_assert(+HIP_OPS == ACTIVITY_DOMAIN_HIP_OPS && +HIP_API == ACTIVITY_DOMAIN_HIP_API, "");
static_assert(+DISPATCH == HIP_OP_ID_DISPATCH && HIP_OP_ID_COPY == 1 && ACTIVITY_API_PHASE_ENTER == 0, "");
#else
static Properties pool;
static void (*on_call)(uint32_t, uint32_t, const ApiData*, void*);
static int is_tracing, count;
static Record records[16];

// A launch of no duration yields a record without times, as an unfinished one does.
void stand_in_launch(uint64_t ns) {
    ApiData call = {100 + count, 0};
    for (; on_call && call.phase < 2; ++call.phase) on_call(HIP_API, 1, &call, 0);
    if (is_tracing) records[count++] = (Record){HIP_OPS, 0, DISPATCH, call.correlation_id, ns ? 5000 : 0, ns ? 5000 + ns : 0, 2, 1, "stand_in_kernel"};
}

const char* roctracer_error_string(void) { return "no error"; }
const char* roctracer_op_string(uint32_t domain, uint32_t op, uint32_t kind) { return "hipModuleLaunchKernel"; }
int roctracer_set_properties(uint32_t domain, void* properties) { return 0; }
int roctracer_open_pool_expl(const Properties* properties, void** out) { return pool = *properties, *out = &pool, 0; }
int roctracer_close_pool_expl(void* given) { return given != &pool; }
int roctracer_enable_domain_callback(uint32_t domain, void* callback, void* arg) { return on_call = callback, domain != HIP_API; }
int roctracer_disable_domain_callback(uint32_t domain) { return on_call = 0, 0; }
int roctracer_enable_domain_activity_expl(uint32_t domain, void* given) { return is_tracing = 1, domain != HIP_OPS || given != &pool; }
int roctracer_disable_domain_activity(uint32_t domain) { return is_tracing = 0; }
int roctracer_flush_activity_expl(void* given) { return pool.buffer_callback_fun(records, records + count, 0), count = 0; }
int roctracer_next_record(const Record* record, const Record** next) { return *next = record + 1, 0; }
int roctracer_get_timestamp(uint64_t* now) { return *now = 9000, 0; }
#endif
