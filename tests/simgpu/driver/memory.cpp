// Allocations start poisoned, end at a page that faults, and are never reused, so use after free faults too.
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <vector>

#include "simulation.h"

namespace {
constexpr char POISON = char(0xCD);
constexpr size_t ALIGNMENT = 16;  // less than CUDA's 256, to leave less room for an overrun to go unseen
const size_t PAGE = sysconf(_SC_PAGESIZE);

struct Allocation {
    char* pages;
    size_t page_bytes, size;
    bool pinned;
    CUcontext context = current_context();
};
auto& allocations = *new std::map<char*, Allocation>;

size_t rounded_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }
char* bytes_at(CUdeviceptr address) { return reinterpret_cast<char*>(address); }

const Allocation* holding(const void* address, size_t size) {
    Locked locked(state_lock);
    auto after = allocations.upper_bound((char*)address);
    if (after == allocations.begin()) return nullptr;
    const auto& [start, allocation] = *--after;
    return (char*)address + size <= start + allocation.size ? &allocation : nullptr;
}

CUresult allocate(void** address, size_t size, bool pinned) {
    NEED_CONTEXT;
    NOT_WHILE_CAPTURING;
    Locked locked(state_lock);
    Controls& controls = simgpu_controls;
    if (!size) return violation("an empty allocation");
    if (controls.memory_limit_mb && controls.live_bytes + size > size_t(controls.memory_limit_mb) << 20) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    const size_t page_bytes = rounded_up(size, PAGE);
    void* reserved = mmap(nullptr, page_bytes + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reserved == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    char* pages = static_cast<char*>(reserved) + PAGE;
    mprotect(pages, page_bytes, PROT_READ | PROT_WRITE);
    memset(pages, POISON, page_bytes);
    char* start = pages + page_bytes - rounded_up(size, ALIGNMENT);
    allocations[start] = {pages, page_bytes, size, pinned};
    ++controls.allocations, ++controls.live_allocations, controls.live_bytes += size;
    return *address = start, CUDA_SUCCESS;
}

CUresult release(char* start, bool pinned) {
    NEED_CONTEXT;
    NOT_WHILE_CAPTURING;
    Locked locked(state_lock);
    if (!allocations.count(start) || allocations[start].pinned != pinned)
        return violation("freeing a wrong pointer");
    const Allocation freed = allocations.extract(start).mapped();
    const auto touched = [](char byte) { return byte != POISON; };
    if (std::any_of(freed.pages, start, touched) ||
        std::any_of(start + freed.size, freed.pages + freed.page_bytes, touched)) {
        violation("memory just outside an allocation was written");
    }
    mmap(freed.pages, freed.page_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    return --simgpu_controls.live_allocations, simgpu_controls.live_bytes -= freed.size, CUDA_SUCCESS;
}

CUresult outside() { return violation("a copy reaches outside live memory", CUDA_ERROR_ILLEGAL_ADDRESS); }
}  // namespace

extern "C" int simgpu_holds(const void* address, size_t size) { return holding(address, size) != nullptr; }

API cuMemAlloc(CUdeviceptr* address, size_t size) {
    return allocate(reinterpret_cast<void**>(address), size, false);
}
API cuMemHostAlloc(void** address, size_t size, unsigned) { return allocate(address, size, true); }
API cuMemFree(CUdeviceptr address) { return release(bytes_at(address), false); }
API cuMemFreeHost(void* address) { return release(static_cast<char*>(address), true); }
API cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned) {
    return *address = CUdeviceptr(host), CUDA_SUCCESS;
}

API cuMemHostRegister(void* address, size_t size, unsigned) {
    NEED_CONTEXT;
    Locked locked(state_lock);
    return allocations[static_cast<char*>(address)] = {nullptr, 0, size, true}, CUDA_SUCCESS;
}

API cuMemHostUnregister(void* address) {
    Locked locked(state_lock);
    const bool was_registered = allocations.erase(static_cast<char*>(address));
    return was_registered ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

// An unknown pointer is no error: cuda.h promises only "default NULL values", and 0 is an ordinal.
API cuPointerGetAttributes(unsigned count, CUpointer_attribute* asked, void** answers, CUdeviceptr address) {
    const Allocation* found = holding(bytes_at(address), 1);
    for (unsigned index = 0; index < count; ++index) {
        if (asked[index] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
            *static_cast<int*>(answers[index]) = 0;
        } else if (asked[index] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
            const int type = !found ? 0 : found->pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
            *static_cast<int*>(answers[index]) = type;
        } else if (asked[index] == CU_POINTER_ATTRIBUTE_CONTEXT) {
            *static_cast<CUcontext*>(answers[index]) = found ? found->context : nullptr;
        } else {
            return CUDA_ERROR_NOT_SUPPORTED;
        }
    }
    return CUDA_SUCCESS;
}

// As in CUDA, pageable memory is read at the call, and pinned memory only when the copy's turn comes.
API cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
    const bool pinned = holding(from, size);
    const std::vector<char> staged((char*)from, (char*)from + (pinned ? 0 : size));
    return enqueue(stream, [=] {
        if (!holding(bytes_at(to), size) || (pinned && !holding(from, size))) return outside();
        simgpu_controls.bytes_uploaded += size;
        return memcpy(bytes_at(to), pinned ? from : staged.data(), size), CUDA_SUCCESS;
    });
}

API cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
    return enqueue(stream, [=] {
        simgpu_controls.bytes_downloaded += size;
        return holding(bytes_at(from), size) ? (memcpy(to, bytes_at(from), size), CUDA_SUCCESS) : outside();
    });
}

API cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return enqueue(stream, [=] {
        if (!holding(bytes_at(to), size) || !holding(bytes_at(from), size)) return outside();
        return memcpy(bytes_at(to), bytes_at(from), size), CUDA_SUCCESS;
    });
}

// From device memory or an array, to device memory or the host.
API cuMemcpy2DAsync(const CUDA_MEMCPY2D* asked, CUstream stream) {
    const CUDA_MEMCPY2D copy = *asked;
    const bool from_array = copy.srcMemoryType == CU_MEMORYTYPE_ARRAY;
    const bool to_host = copy.dstMemoryType == CU_MEMORYTYPE_HOST;
    const size_t width = copy.WidthInBytes;
    if ((!from_array && (copy.srcMemoryType != CU_MEMORYTYPE_DEVICE || copy.srcPitch < width)) ||
        (!to_host && copy.dstMemoryType != CU_MEMORYTYPE_DEVICE) || copy.dstPitch < width ||
        copy.srcXInBytes || copy.srcY || copy.dstXInBytes || copy.dstY) {
        return violation("a 2D copy has a wrong memory type, pitch or offset");
    }
    // cuda.h warns that a copy within the device may fail unless its pitch is one of cuMemAllocPitch's.
    if (!to_host && copy.dstPitch % 512) return violation("a 2D copy within the device has an odd pitch");
    return enqueue(stream, [=] {
        if (from_array && (!holding(copy.srcArray, sizeof(CUarray_st)) || width > copy.srcArray->row_bytes ||
                           copy.Height > copy.srcArray->rows)) {
            return outside();
        }
        for (size_t row = 0; row < copy.Height; ++row) {
            const char* from = from_array ? copy.srcArray->bytes + row * copy.srcArray->pitch
                                          : bytes_at(copy.srcDevice) + row * copy.srcPitch;
            char* to = (to_host ? (char*)copy.dstHost : bytes_at(copy.dstDevice)) + row * copy.dstPitch;
            if (!holding(from, width) || (!to_host && !holding(to, width))) return outside();
            memcpy(to, from, width);
        }
        if (to_host) simgpu_controls.bytes_downloaded += width * copy.Height;
        return CUDA_SUCCESS;
    });
}

API cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    return enqueue(stream, [=] {
        return holding(bytes_at(to), size) ? (memset(bytes_at(to), value, size), CUDA_SUCCESS) : outside();
    });
}
