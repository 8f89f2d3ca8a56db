// A stand-in for NVML. It refuses the queries that STAND_IN_REFUSES names.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, CLOCK_SM = 1, POWER_CAP = 0x4 };

static int status_of(const char* query) {
    const char* refused = getenv("STAND_IN_REFUSES");
    return refused && strstr(refused, query) ? NOT_SUPPORTED : SUCCESS;
}

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, void** card) { return status_of("card"); }

int nvmlSystemGetDriverVersion(char* version, unsigned length) {
    strncpy(version, "550.1", length);
    return status_of("version");
}

int nvmlDeviceGetClockInfo(void* card, int clock, unsigned* mhz) {
    *mhz = clock == CLOCK_SM ? 1400 : 1600;
    return status_of(clock == CLOCK_SM ? "sm" : "memory");
}

int nvmlDeviceGetCurrentClocksThrottleReasons(void* card, uint64_t* reasons) {
    *reasons = POWER_CAP;
    return status_of("reasons");
}
