// EGL images as CUDA resources, after cudaEGL.h, which is not included since it needs EGL's own headers.
#include <set>

#include "simulation.h"

struct CUeglFrame {
    union {
        CUarray pArray[3];
        void* pPitch[3];
    } frame;
    unsigned width, height, depth, pitch, planeCount, numChannels;
    enum { ARRAY, PITCH } frameType;
    int eglColorFormat;
    CUarray_format cuFormat;
};

struct CUgraphicsResource_st {
    CUeglFrame mapped;
    CUdeviceptr arrays;  // in simulated memory, so that a copy from one that is unregistered is noticed
};

namespace {
auto& resources = *new std::set<CUgraphicsResource>;
}

API cuGraphicsEGLRegisterImage(CUgraphicsResource* resource, const EglImage* image, unsigned flags) {
    NEED_CONTEXT;
    if (!image || flags > 2) return CUDA_ERROR_INVALID_VALUE;
    const auto& [luma, chroma] = image->planes;
    CUeglFrame mapped{{}, unsigned(luma.row_bytes), unsigned(luma.rows), 1, 0, 2, 1};
    mapped.cuFormat = CU_AD_FORMAT_UNSIGNED_INT8;
    CUdeviceptr arrays;
    if (const CUresult failure = cuMemAlloc(&arrays, sizeof image->planes)) return failure;
    for (int plane = 0; plane < 2; ++plane) {
        const CUarray array = &(reinterpret_cast<CUarray>(arrays)[plane] = image->planes[plane]);
        mapped.frame.pPitch[plane] = image->block_linear ? (void*)array : (void*)array->bytes;
    }
    if (!image->block_linear) mapped.frameType = CUeglFrame::PITCH, mapped.pitch = luma.pitch;
    Locked locked(state_lock);
    resources.insert(*resource = new CUgraphicsResource_st{mapped, arrays});
    return ++simgpu_controls.egl_registrations, ++simgpu_controls.live_handles, CUDA_SUCCESS;
}

API cuGraphicsResourceGetMappedEglFrame(CUeglFrame* frame, CUgraphicsResource resource, unsigned, unsigned) {
    NEED_CONTEXT;
    Locked locked(state_lock);
    if (!resources.count(resource)) return violation("a resource is not registered", CUDA_ERROR_NOT_MAPPED);
    return *frame = resource->mapped, CUDA_SUCCESS;
}

API cuGraphicsUnregisterResource(CUgraphicsResource resource) {
    NEED_CONTEXT;
    Locked locked(state_lock);
    if (!resources.erase(resource)) return violation("a resource is not registered", CUDA_ERROR_INVALID_HANDLE);
    return --simgpu_controls.live_handles, cuMemFree(resource->arrays);
}
