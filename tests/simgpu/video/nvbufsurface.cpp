// A stand-in for NVIDIA's libnvbufsurface, with the pool behind one element's output.
//
// The structs are declared field by field after nvbufsurface.h, whole, so that the compiler works out the
// offsets. JetPack 7 added fields to three of them.
#include <stdint.h>
#include <string.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <vector>

#include "../driver/simulation.h"

constexpr int PADDING = 4, MAX_PLANES = 4;
enum NvBufSurfaceLayout { LAYOUT_PITCH, LAYOUT_BLOCK_LINEAR };
enum NvBufSurfaceMemType { MEM_DEFAULT, MEM_CUDA_PINNED, MEM_CUDA_DEVICE, MEM_CUDA_UNIFIED, MEM_SURFACE_ARRAY };

struct NvBufSurfacePlaneParams {
    uint32_t num_planes;
    uint32_t width[MAX_PLANES], height[MAX_PLANES], pitch[MAX_PLANES], offset[MAX_PLANES];
    uint32_t psize[MAX_PLANES], bytesPerPix[MAX_PLANES];
    void* _reserved[PADDING * MAX_PLANES];
};

template <bool JETPACK_7>
struct NvBufSurfaceMappedAddr {
    void* addr[MAX_PLANES];
    void* eglImage;
    void* nvmmPtr_and_cudaPtr[JETPACK_7 ? 2 : 0];
    void* _reserved[PADDING];
};

template <bool JETPACK_7>
struct NvBufSurfaceParams {
    uint32_t width, height, pitch;
    int colorFormat;
    NvBufSurfaceLayout layout;
    uint64_t bufferDesc;
    uint32_t dataSize;
    void* dataPtr;
    NvBufSurfacePlaneParams planeParams;
    NvBufSurfaceMappedAddr<JETPACK_7> mappedAddr;
    void* paramex;
    void* cudaBuffer[JETPACK_7 ? 1 : 0];
    void* _reserved[JETPACK_7 ? PADDING : PADDING - 1];
};

template <bool JETPACK_7>
struct NvBufSurface {
    uint32_t gpuId, batchSize, numFilled;
    bool isContiguous;
    NvBufSurfaceMemType memType;
    NvBufSurfaceParams<JETPACK_7>* surfaceList;
    bool isImportedBuf[JETPACK_7 ? 1 : 0];
    void* _reserved[PADDING];
};

static_assert(sizeof(NvBufSurface<false>) == 64 && sizeof(NvBufSurfaceParams<false>) == 384);
static_assert(sizeof(NvBufSurface<true>) == 72 && sizeof(NvBufSurfaceParams<true>) == 416);

// Mirrored in nvmm.py.
struct PoolOptions {
    int surfaces, width, height, colorFormat, memType, layout, jetpack;
    int misreported_pitch;  // added to what the descriptor says
    int refuses_egl;
    int stale_egl;  // CUDA goes on seeing the pixels that a surface held when it was mapped
};

namespace {
struct Pool;

struct Surface {
    Pool* pool;
    EglImage image;
    CUdeviceptr memory, snapshot;
    size_t size;
    void** eglImage;
};

struct Pool {
    PoolOptions options;
    std::deque<void*> idle;
    bool stopped = false;
};

std::mutex lock;
auto& changed = *new std::condition_variable;
auto& surfaces = *new std::map<void*, Surface>;  // by descriptor

struct InContext {
    InContext() {
        CUcontext primary;
        cuInit(0), cuDevicePrimaryCtxRetain(&primary, 0), cuCtxPushCurrent(primary);
    }
    ~InContext() {
        CUcontext primary;
        cuCtxPopCurrent(&primary);
    }
};

template <bool JETPACK_7>
void add_surface(Pool* pool) {
    const PoolOptions& options = pool->options;
    auto* params = new NvBufSurfaceParams<JETPACK_7>{uint32_t(options.width), uint32_t(options.height)};
    const auto memType = NvBufSurfaceMemType(options.memType);
    auto* batch = new NvBufSurface<JETPACK_7>{0, 1, memType != MEM_CUDA_DEVICE, false, memType, params};
    Surface& surface = surfaces[batch] = {pool, {}, 0, 0, 0, &params->mappedAddr.eglImage};
    NvBufSurfacePlaneParams& planes = params->planeParams;
    planes.num_planes = 2;
    for (int at = 0; at < 2; ++at) {  // the planes have different pitches, and a gap between them
        planes.width[at] = (options.width + at) >> at, planes.height[at] = (options.height + at) >> at;
        planes.bytesPerPix[at] = at + 1;
        planes.pitch[at] = ((planes.width[at] << at) / 256 + 1 + at) * 256;
        planes.offset[at] = surface.size;
        surface.size += planes.psize[at] = planes.pitch[at] * (planes.height[at] + 8);
    }
    cuMemAlloc(&surface.memory, surface.size);
    surface.image.block_linear = options.layout == LAYOUT_BLOCK_LINEAR;
    for (int at = 0; at < 2; ++at) {
        const char* bytes = reinterpret_cast<char*>(surface.memory) + planes.offset[at];
        surface.image.planes[at] = {bytes, planes.pitch[at], planes.width[at] << at, planes.height[at]};
        planes.pitch[at] += options.misreported_pitch;
    }
    params->pitch = planes.pitch[0], params->colorFormat = options.colorFormat;
    params->layout = NvBufSurfaceLayout(options.layout), params->dataSize = surface.size;
    params->bufferDesc = 40 + pool->idle.size();  // file descriptors, so each new pool has the same ones
    params->dataPtr = memType == MEM_SURFACE_ARRAY ? (void*)0xBAD : (void*)surface.memory;
    pool->idle.push_back(batch);
}

void destroy(void* descriptor) {
    InContext context;
    const Surface surface = surfaces.extract(descriptor).mapped();
    cuMemFree(surface.memory);
    if (surface.snapshot) cuMemFree(surface.snapshot);
}

template <class Visit>
void each_row(const Surface& surface, char* packed, Visit visit) {
    for (const CUarray_st& plane : surface.image.planes) {
        for (size_t row = 0; row < plane.rows; ++row, packed += plane.row_bytes) {
            visit(const_cast<char*>(plane.bytes) + row * plane.pitch, packed, plane.row_bytes);
        }
    }
}
}  // namespace

extern "C" {
int NvBufSurfaceMapEglImage(void* descriptor, int index) {
    std::lock_guard locked(lock);
    Surface& surface = surfaces.at(descriptor);
    const PoolOptions& options = surface.pool->options;
    if (index > 0 || options.memType != MEM_SURFACE_ARRAY || options.refuses_egl) return -1;
    auto* image = new EglImage(surface.image);
    if (options.stale_egl) {
        InContext context;
        cuMemAlloc(&surface.snapshot, surface.size);
        memcpy((void*)surface.snapshot, (void*)surface.memory, surface.size);
        for (CUarray_st& plane : image->planes) plane.bytes += surface.snapshot - surface.memory;
    }
    return *surface.eglImage = image, 0;
}

Pool* simnvmm_pool(const PoolOptions* options) {
    std::lock_guard locked(lock);
    InContext context;
    Pool* pool = new Pool{*options};
    for (int made = 0; made < options->surfaces; ++made) {
        options->jetpack == 7 ? add_surface<true>(pool) : add_surface<false>(pool);
    }
    return pool;
}

// Waits for as long as every surface is held, as a decoder does. Null once the pool has stopped.
void* simnvmm_fill(Pool* pool, char* packed_nv12) {
    std::unique_lock locked(lock);
    changed.wait(locked, [&] { return pool->stopped || !pool->idle.empty(); });
    if (pool->stopped) return nullptr;
    void* descriptor = pool->idle.front();
    pool->idle.pop_front();
    each_row(surfaces.at(descriptor), packed_nv12, [](char* row, char* from, size_t n) { memcpy(row, from, n); });
    return descriptor;
}

// As the hardware converter reads a surface. Gives its colour format.
int simnvmm_read(void* descriptor, char* packed_nv12) {
    std::lock_guard locked(lock);
    const Surface& surface = surfaces.at(descriptor);
    each_row(surface, packed_nv12, [](char* row, char* to, size_t n) { memcpy(to, row, n); });
    return surface.pool->options.colorFormat;
}

// Its pixels are spoiled at once, so that a copy which was not waited for goes wrong.
void simnvmm_release(void* descriptor) {
    std::lock_guard locked(lock);
    const Surface& surface = surfaces.at(descriptor);
    memset((void*)surface.memory, 0x5A, surface.size);
    surface.pool->stopped ? destroy(descriptor) : surface.pool->idle.push_back(descriptor);
    changed.notify_all();
}

void simnvmm_stop(Pool* pool) {
    std::lock_guard locked(lock);
    pool->stopped = true;
    for (; !pool->idle.empty(); pool->idle.pop_front()) destroy(pool->idle.front());
    changed.notify_all();
}
}
