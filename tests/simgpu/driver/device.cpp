// The device, its primary context, modules and launches.
#include <dlfcn.h>
#include <elf.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <vector>

#include "simulation.h"

Controls simgpu_controls{getenv("SIMGPU_ENABLED") != nullptr};
std::recursive_mutex state_lock;

namespace {
const CUcontext PRIMARY = reinterpret_cast<CUcontext>(0x100);
constexpr size_t MOST_ARGUMENT_BYTES = 4096;
const CUcontext CREATED = reinterpret_cast<CUcontext>(0x200);
thread_local CUcontext contexts[16];  // no vector, which would be gone before pycuda leaves
thread_local int context_depth;
pid_t started_in;
std::string& violations = *new std::string;
}  // namespace

bool has_context() { return context_depth > 0 && getpid() == started_in; }
CUcontext current_context() { return has_context() ? contexts[context_depth - 1] : nullptr; }

CUresult violation(const std::string& what, CUresult code) {
    Locked locked(state_lock);
    if (violations.size() < 4000) violations += what + "\n";
    if (getenv("SIMGPU_ENABLED")) fprintf(stderr, "simulated GPU violation: %s\n", what.c_str());
    return code;
}

extern "C" void simgpu_violation(const char* what) { violation(what); }

extern "C" const char* simgpu_take_violations() {
    static std::string taken;
    Locked locked(state_lock);
    taken = violations;
    violations.clear();
    return taken.c_str();
}

// Switched off, this is a driver on a machine with no GPU.
API cuInit(unsigned) {
    if (!simgpu_controls.enabled) return CUDA_ERROR_NO_DEVICE;
    if (!started_in) started_in = getpid();
    return started_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

API cuDriverGetVersion(int* version) {
    return *version = simgpu_controls.driver_version ? simgpu_controls.driver_version : 13000, CUDA_SUCCESS;
}
API cuCtxGetDevice(CUdevice* device) { return *device = 0, CUDA_SUCCESS; }
API cuDeviceGetCount(int* count) { return *count = simgpu_controls.enabled, CUDA_SUCCESS; }
API cuDeviceGet(CUdevice* device, int ordinal) {
    return *device = 0, ordinal ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}
API cuDeviceGetName(char* name, int size, CUdevice) {
    return snprintf(name, size, "Simulated GPU"), CUDA_SUCCESS;
}
API cuDeviceGetPCIBusId(char* id, int size, CUdevice) {
    return snprintf(id, size, "0000:65:00.0"), CUDA_SUCCESS;
}
API cuDeviceComputeCapability(int* major, int* minor, CUdevice) {
    return *major = 8, *minor = 7, CUDA_SUCCESS;
}
API cuDeviceTotalMem(size_t* bytes, CUdevice) { return *bytes = size_t(8) << 30, CUDA_SUCCESS; }

API cuGetErrorString(CUresult code, const char** text) {
    static thread_local char buffer[40];
    snprintf(buffer, sizeof buffer, "simulated CUDA error %d", code);
    return *text = code == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected" : buffer, CUDA_SUCCESS;
}

API cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_INTEGRATED:
            return *value = simgpu_controls.integrated, CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
            return *value = 8, CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
            return *value = 8, CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
            return *value = 7, CUDA_SUCCESS;
        default:
            return CUDA_ERROR_NOT_SUPPORTED;
    }
}

API cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = PRIMARY, CUDA_SUCCESS; }
API cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
// pycuda's name for that release at exit, and for destroying a context that it made.
API cuCtxDetach(CUcontext context) { return context_depth -= context == CREATED, CUDA_SUCCESS; }
API cuCtxGetCurrent(CUcontext* context) { return *context = current_context(), CUDA_SUCCESS; }
API cuCtxPushCurrent(CUcontext context) { return contexts[context_depth++] = context, CUDA_SUCCESS; }
#if CUDA_VERSION >= 13000
API cuCtxCreate(CUcontext* made, CUctxCreateParams*, unsigned, CUdevice) {
#else
API cuCtxCreate(CUcontext* made, unsigned, CUdevice) {
#endif
    return cuCtxPushCurrent(*made = CREATED);
}

API cuCtxPopCurrent(CUcontext* context) {
    if (!context_depth) return violation("a context was popped but never pushed", CUDA_ERROR_INVALID_CONTEXT);
    return *context = contexts[--context_depth], CUDA_SUCCESS;
}

// A "cubin" is a host library, made by toolkit/bin/nvcc.
API cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count, CUjit_option* options,
                       void** values) {
    NEED_CONTEXT;
    NOT_WHILE_CAPTURING;
    for (unsigned i = 0; i < count; ++i) {
        if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
            options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) {
            values[i] = nullptr;
        }
    }
    const auto* elf = static_cast<const Elf64_Ehdr*>(image);
    if (memcmp(image, ELFMAG, SELFMAG) || elf->e_machine == EM_CUDA) return CUDA_ERROR_INVALID_IMAGE;
    const std::string bytes(static_cast<const char*>(image), elf->e_shoff + elf->e_shnum * elf->e_shentsize);

    Locked locked(state_lock);
    static auto& loaded = *new std::map<std::string, void*>;
    if (!loaded.count(bytes)) {
        const int file =
            memfd_create("kernels", MFD_CLOEXEC);  // stays open, since dlopen knows it by its path
        if (write(file, bytes.data(), bytes.size()) < 0) return CUDA_ERROR_OUT_OF_MEMORY;
        loaded[bytes] = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    }
    if (!(*module = static_cast<CUmodule>(loaded[bytes]))) return CUDA_ERROR_INVALID_IMAGE;
    return ++simgpu_controls.live_handles, CUDA_SUCCESS;
}

API cuModuleUnload(CUmodule) {
    NEED_CONTEXT;
    NOT_WHILE_CAPTURING;
    Locked locked(state_lock);
    return --simgpu_controls.live_handles, CUDA_SUCCESS;
}

API cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    *function = static_cast<CUfunction>(dlsym(module, name));
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

API cuFuncSetBlockShape(CUfunction, int, int, int) { return CUDA_SUCCESS; }

extern "C" int simgpu_launch(const void* kernel, Extent grid, Extent block, const void* argument, size_t size,
                             CUstream stream) {
    const unsigned threads = block.x * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || !threads || threads > 1024 ||
        threads % 32 || size > MOST_ARGUMENT_BYTES) {
        return violation("a launch has an impossible shape");
    }
    const std::vector<char> frozen(static_cast<const char*>(argument),
                                   static_cast<const char*>(argument) + size);
    return enqueue(stream, [=] { return run_kernel(kernel, grid, block, frozen.data()); });
}

API cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned, CUstream stream, void**, void** extra) {
    const size_t size = *static_cast<size_t*>(extra[3]);  // pycuda passes one packed buffer
    return CUresult(simgpu_launch(function, {gx, gy, gz}, {bx, by, bz}, extra[1], size, stream));
}
