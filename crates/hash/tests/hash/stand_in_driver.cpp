// Enough of libcuda.so to run the kernel's own source on the CPU, one thread after another.
// Each allocation ends just before a page that cannot be touched, so an overrun is a crash.

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>

#define __device__
#define __global__

static struct { unsigned x; } blockIdx, blockDim, threadIdx;

static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

#include "../../src/cuda/digests.cuh"
#include "../../src/cuda/kernel.cu"

enum Result { SUCCESS = 0, INVALID_VALUE = 1, NO_DEVICE = 100, UNSUPPORTED_PTX_VERSION = 222, NOT_FOUND = 500, LAUNCH_FAILED = 719 };

static const size_t PAGE = 4096;
static std::map<u8*, size_t> allocations;
static void* current_context;
static int launches;

static bool has_fault(const char* name) {
    const char* fault = getenv("STAND_IN_FAULT");
    return fault && !strcmp(fault, name);
}

static size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

static Result give_handle(void** handle) {
    *handle = &launches;
    return SUCCESS;
}

static Result copy(void* to, const void* from, size_t bytes, u8* on_device) {
    auto after = allocations.upper_bound(on_device);
    if (after == allocations.begin() || (--after, on_device + bytes > after->first + after->second)) return INVALID_VALUE;
    memcpy(to, from, bytes);
    return SUCCESS;
}

template <class T> static T* argument(void** arguments, int at) { return *(T**)arguments[at]; }

extern "C" {

Result cuInit(unsigned) { return has_fault("no device") ? NO_DEVICE : SUCCESS; }

Result cuDeviceGet(int* device, int) { return *device = 0, SUCCESS; }

Result cuDeviceGetName(char* name, int room, int) { return strncpy(name, "stand-in", room), SUCCESS; }

// Compute capability 8.0, and no other feature.
Result cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 8 : 0, SUCCESS; }

Result cuDevicePrimaryCtxRetain(void** context, int) { return give_handle(context); }

Result cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }

Result cuCtxGetCurrent(void** context) { return *context = current_context, SUCCESS; }

Result cuCtxSetCurrent(void* context) { return current_context = context, SUCCESS; }

// Like a driver that is older than NVRTC, it takes a cubin and no PTX.
Result cuModuleLoadData(void** module, const char* image) {
    return memcmp(image, "\177ELF", 4) ? UNSUPPORTED_PTX_VERSION : give_handle(module);
}

Result cuModuleUnload(void*) { return SUCCESS; }

Result cuModuleGetFunction(void** function, void*, const char* name) {
    return strcmp(name, "hash_chains") ? NOT_FOUND : give_handle(function);
}

Result cuEventCreate(void** event, unsigned) { return give_handle(event); }

Result cuEventRecord(void*, void*) { return SUCCESS; }

Result cuEventDestroy_v2(void*) { return SUCCESS; }

Result cuStreamWaitEvent(void*, void*, unsigned) { return SUCCESS; }

Result cuStreamSynchronize(void*) { return SUCCESS; }

Result cuMemAlloc_v2(u8** start, size_t bytes) {
    if (bytes == 0) return INVALID_VALUE;
    u8* pages = (u8*)mmap(nullptr, whole_pages(bytes) + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + whole_pages(bytes), PAGE, PROT_NONE);
    *start = pages + (whole_pages(bytes) - bytes) / 8 * 8;
    allocations[*start] = bytes;
    return SUCCESS;
}

Result cuMemFree_v2(u8* start) {
    auto allocation = allocations.extract(start);
    if (!allocation) return INVALID_VALUE;
    return munmap(start - (size_t)start % PAGE, whole_pages(allocation.mapped()) + PAGE), SUCCESS;
}

Result cuMemsetD8Async(u8* start, u8 value, size_t bytes, void*) { return memset(start, value, bytes), SUCCESS; }

Result cuMemcpyHtoDAsync_v2(u8* to, const void* from, size_t bytes, void*) { return copy(to, from, bytes, to); }

Result cuMemcpyDtoHAsync_v2(void* to, u8* from, size_t bytes, void*) { return copy(to, from, bytes, from); }

Result cuLaunchKernel(void*, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned, void*,
                      void** arguments, void**) {
    if (blocks == 0) return INVALID_VALUE;
    if (++launches >= 2 && has_fault("second launch")) return LAUNCH_FAILED;
    blockDim.x = threads;
    // Backwards, so that no thread can rely on an earlier one.
    for (unsigned thread = blocks * threads; thread-- > 0;) {
        blockIdx.x = thread / threads;
        threadIdx.x = thread % threads;
        hash_chains(*(u32*)arguments[0], argument<Chain>(arguments, 1), argument<Block>(arguments, 2),
                    argument<u32>(arguments, 3), argument<u8>(arguments, 4), argument<u8>(arguments, 5),
                    argument<u64>(arguments, 6), argument<u8>(arguments, 7), argument<Hashed>(arguments, 8),
                    argument<u32>(arguments, 9));
    }
    return SUCCESS;
}
}
