/* A stand-in for libnvidia-ml.so.1. FAKE_* variables, read at each call, describe the machine. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, GPU_IS_LOST = 15, SLICE = 1000 };
typedef struct { unsigned long long total, free, used; } Memory;

static int setting(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? atoi(text) : otherwise;
}
/* A handle is its GPU's index plus one; a MIG device's is SLICE plus its slot. */
static int number(void *handle) { return (int)(intptr_t)handle - 1; }
static int is_slice(void *handle) { return number(handle) >= SLICE; }

int nvmlInitWithFlags(unsigned flags) { return setting("FAKE_INIT", OK); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = setting("FAKE_GPUS", 8); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = (void *)(intptr_t)(index + 1);
    if ((int)index == setting("FAKE_FORBIDDEN", -1)) return NO_PERMISSION;
    return (int)index == setting("FAKE_LOST", -1) ? GPU_IS_LOST : OK;
}
int nvmlDeviceGetName(void *handle, char *name, unsigned size) {
    snprintf(name, size, number(handle) == setting("FAKE_ODD", -1) ? "Tesla T4" : "NVIDIA A100-SXM4-80GB");
    return OK;
}
int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned size) {
    snprintf(uuid, size, is_slice(handle) ? "MIG-%04dbeef-0000" : "GPU-%04dcafe-0000", number(handle) % SLICE);
    return OK;
}
int nvmlDeviceGetMemoryInfo(void *handle, Memory *memory) {
    memory->total = (is_slice(handle) ? 10ULL : 80ULL) << 30;
    memory->used = number(handle) ? 0 : (unsigned long long)setting("FAKE_USED_GIB", 0) << 30;
    memory->free = memory->total - memory->used;
    return setting("FAKE_MEMORY", OK);
}
int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) {
    *major = setting("FAKE_CAPABILITY", 80) / 10;
    *minor = setting("FAKE_CAPABILITY", 80) % 10;
    return OK;
}
int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return number(handle) == setting("FAKE_MIG", -1) ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetRemappedRows(void *handle, unsigned *mended, unsigned *lost, unsigned *pending, unsigned *failed) {
    *mended = *failed = 0;
    *lost = *pending = number(handle) == setting("FAKE_REMAPPING", -1);
    return OK;
}
int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(void *parent, unsigned slot, void **handle) {
    *handle = (void *)(intptr_t)(SLICE + slot + 1);
    return slot < 2 ? OK : NOT_FOUND;
}
int nvmlDeviceGetGpuInstanceId(void *handle, unsigned *id) { *id = 5 + number(handle) % SLICE; return OK; }
int nvmlDeviceGetComputeInstanceId(void *handle, unsigned *id) { *id = 0; return OK; }
