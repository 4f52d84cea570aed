/* A stand-in for libnvidia-ml.so.1 with two devices. FAIL=function:code makes one call fail. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned long long u64;
#define GIB (1ull << 30)
#define CHECK \
    const char *fail = getenv("FAIL"); \
    if (fail && !strncmp(fail, __func__, strchr(fail, ':') - fail)) return atoi(strchr(fail, ':') + 1)

int nvmlInit_v2(void) { CHECK; return 0; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "555.1"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { CHECK; *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, u64 *handle) { *handle = (7ull << 40) + index; return 0; }
int nvmlDeviceGetName(u64 handle, char *text, unsigned size) { snprintf(text, size, "Card %d", (int)handle); return 0; }
int nvmlDeviceGetUUID(u64 handle, char *text, unsigned size) { snprintf(text, size, "GPU-%llx", handle); return 0; }

int nvmlDeviceGetMemoryInfo(u64 handle, u64 *memory) {
    CHECK;
    memory[0] = 16 * GIB, memory[2] = (3 + (int)handle) * GIB, memory[1] = memory[0] - memory[2];
    return 0;
}

static int processes(unsigned *count, char *entries, int stride) {
    unsigned room = *count;
    *count = 40;
    if (room < 40) return 7;
    for (unsigned i = 0; i < 40; i++) {
        *(unsigned *)(entries + i * stride) = 5000000 + i;
        *(u64 *)(entries + i * stride + 8) = i ? i * 1000 : ~0ull;
    }
    return 0;
}
int nvmlDeviceGetComputeRunningProcesses(u64 handle, unsigned *count, char *entries) { return processes(count, entries, 16); }

#ifndef OLD
int nvmlDeviceGetComputeRunningProcesses_v2(u64 handle, unsigned *count, char *entries) { return processes(count, entries, 24); }
int nvmlDeviceGetComputeRunningProcesses_v3(u64 handle, unsigned *count, char *entries) { return processes(count, entries, 24); }
int nvmlDeviceGetMemoryInfo_v2(u64 handle, u64 *memory) {
    CHECK;
    if ((unsigned)memory[0] != 0x02000028) return 25;
    memory[1] = 16 * GIB, memory[2] = GIB, memory[4] = (2 + (int)handle) * GIB, memory[3] = 15 * GIB - memory[4];
    return 0;
}
int nvmlDeviceGetMigMode(u64 handle, unsigned *mode, unsigned *pending) { *mode = getenv("MIG") && (int)handle == 1; return 0; }
int nvmlDeviceGetMaxMigDeviceCount(u64 handle, unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(u64 handle, unsigned slot, u64 *part) { *part = handle + 4 + slot; return slot == 1 ? 6 : 0; }
#endif
