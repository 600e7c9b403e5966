/* A stand-in for libcuda.so.1, with the calls of scripts/gpu-check's worker. It claims memory in /run/lab, where
   nvml.c and nvidia-smi find it. Files there switch on faults: cuda-unpinned, cuda-stingy, cuda-full. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { OK = 0, INVALID = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, BAD_DEVICE = 101, NO_CONTEXT = 201 };
enum { MAX_CARDS = 16, CONTEXT_MIB = 300 };
#define FAULT(name) (access("/run/lab/cuda-" name, F_OK) == 0)
/* Above 32 bits, so that a caller who passes a plain int is found out. */
#define BASE 0x7f0000000000ULL

static char uuids[MAX_CARDS][96];
static int visible[MAX_CARDS], count, *current;
static size_t allocated;
static unsigned char contents;

int cuInit(unsigned flags) {
    int cards = 0;
    const char *list = FAULT("unpinned") ? NULL : getenv("CUDA_VISIBLE_DEVICES");
    FILE *file = fopen("/run/lab/gpus", "re");
    if (flags || !file) return INVALID;
    while (cards < MAX_CARDS && fscanf(file, " %*[^|]|%95[^|]|%*[^\n]", uuids[cards]) == 1) cards++;
    fclose(file);
    for (count = 0; !list && count < cards; count++) visible[count] = count;
    for (char *name = list ? strtok(strdup(list), ",") : NULL; name; name = strtok(NULL, ","))
        for (int card = 0; card < cards && count < MAX_CARDS; card++)
            if (name[0] == 'G' ? !strncmp(name, uuids[card], strlen(name)) : atoi(name) == card) visible[count++] = card;
    return count ? OK : NO_DEVICE;
}

#define DEVICE(number) if (!count) return NOT_INITIALIZED; if (number < 0 || number >= count) return BAD_DEVICE

int cuGetErrorName(int error, const char **out) {
    *out = error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
    return *out ? OK : INVALID;
}
int cuDeviceGetCount(int *out) { DEVICE(0); *out = count; return OK; }
int cuDeviceGet(int *out, int ordinal) { DEVICE(ordinal); *out = ordinal; return OK; }
int cuDeviceGetUuid_v2(unsigned char *out, int device) {
    DEVICE(device);
    for (const char *text = uuids[visible[device]] + strlen("GPU-"); *text; text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", out++);
    }
    return OK;
}
int cuDevicePrimaryCtxRetain(int **out, int device) { DEVICE(device); *out = &visible[device]; return OK; }
int cuCtxSetCurrent(int *context) { current = context; return OK; }
int cuCtxSynchronize(void) { return current ? OK : NO_CONTEXT; }

int cuMemAlloc_v2(unsigned long long *out, size_t size) {
    char path[64];
    if (!current) return NO_CONTEXT;
    if (FAULT("full")) return OUT_OF_MEMORY;
    snprintf(path, sizeof path, "/run/lab/claims/cuda-%d", getpid());
    int claim = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
    flock(claim, LOCK_EX);
    dprintf(claim, "%d %zu %d\n", *current, FAULT("stingy") ? 100 : CONTEXT_MIB + (size >> 20), getpid());
    *out = BASE, allocated = size;
    return OK;
}
int cuMemsetD8_v2(unsigned long long to, unsigned char value, size_t size) {
    if (to != BASE || size != allocated) return INVALID;
    contents = value;
    return OK;
}
int cuMemcpyDtoH_v2(void *to, unsigned long long from, size_t size) {
    if (from < BASE || from + size > BASE + allocated) return INVALID;
    memset(to, contents, size);
    return OK;
}
