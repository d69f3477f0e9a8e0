// A stand-in for libcuda.so.1. Queued work runs only when something waits for it, so a missing wait gives
// wrong results. Breaking one of CUDA's rules is noted as a violation, which fails the test.
#pragma once

#include <cuda.h>

#include <functional>
#include <mutex>
#include <string>

#define API extern "C" CUresult
#define NEED_CONTEXT    \
    if (!has_context()) \
    return violation(std::string(__func__) + " with no current context", CUDA_ERROR_INVALID_CONTEXT)
#define NOT_WHILE_CAPTURING \
    if (CUresult refusal = refuse_during_capture(__func__)) return refusal

// Mirrored in simulation.py.
struct Controls {
    int enabled, integrated, reverse_threads;
    int memory_limit_mb;  // 0: none
    int ignored_barrier_line;
    int driver_version;  // 0: CUDA 13.0
    char ignored_barrier_file[64];
    long allocations, live_allocations, live_bytes, live_handles, bytes_uploaded, captures, graph_launches;
    long spinning_waits;  // for events
    long bytes_downloaded, egl_registrations;
};
extern "C" Controls simgpu_controls;

// Never held while queued work runs: that may need Python's lock, which a thread that queues work may hold.
extern std::recursive_mutex state_lock;
using Locked = std::lock_guard<std::recursive_mutex>;
using Work = std::function<CUresult()>;

// Opaque to the product, which can only copy from it.
struct CUarray_st {
    const char* bytes;
    size_t pitch, row_bytes, rows;
};

// What an EGLImageKHR points to here: an NV12 surface.
struct EglImage {
    CUarray_st planes[2];
    bool block_linear;
};

struct Extent {
    unsigned x, y, z;
};

CUresult violation(const std::string& what, CUresult code = CUDA_ERROR_INVALID_VALUE);
bool has_context();
CUcontext current_context();
CUresult refuse_during_capture(const char* call);
CUresult enqueue(CUstream stream, Work work);
CUresult run_kernel(const void* kernel, Extent grid, Extent block, const void* argument);
