// Decode and NMS as a TensorRT IPluginV3, so that an engine gives finished boxes in any host.
//
// Inputs: the head's tensors, then two constants: the class filter and the WordTree table.
// Outputs, as EfficientNMS has them: num_dets (N x 1), det_boxes (N x max_det x 4, corners in network
// pixels), det_scores and det_classes (N x max_det). Rows past num_dets are zero. building/tensorrt_graph.py writes the
// node.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

#include "decode.cuh"
#include "nms.cuh"
#include "plugin_fields.cuh"

#define SPELLED(words) #words
#define QUOTED(macro) SPELLED(macro)
#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace edge_yolo {

// The workspace has no lasting contents, so each run starts by writing the thresholds and clearing the
// counts.
struct StartJob {
    Thresholds values;
    Thresholds* thresholds;
    uint32_t* key_counts;
    int32_t frames;
};

extern "C" __global__ void start_select(const StartJob __grid_constant__ job) {
    if (threadIdx.x == 0) *job.thresholds = job.values;
    for (int frame = threadIdx.x; frame < job.frames; frame += WARP) job.key_counts[frame] = 0;
}

namespace {
using namespace nvinfer1;

constexpr char NAME[] = "EdgeYoloSelect";
constexpr char VERSION[] = "1";  // raise it, here and in ops/packed_head.py, when Head or a field changes
constexpr int CONSTANT_INPUTS = 2;
constexpr int OUTPUTS = 4;
constexpr DataType OUTPUT_TYPES[OUTPUTS] = {DataType::kINT32, DataType::kFLOAT, DataType::kFLOAT,
                                            DataType::kINT32};
constexpr DataType ELEMENT_TYPES[] = {DataType::kFLOAT, DataType::kHALF, DataType::kINT32, DataType::kINT64};

// Set by edge_yolo_load_with while the self-check loads an engine.
thread_local const Thresholds* replacement_thresholds;

int element_of(DataType type) {
    for (int element = 0; element < 4; ++element) {
        if (ELEMENT_TYPES[element] == type) return element;
    }
    return -1;
}

// Hands out aligned parts of the workspace. With a base of zero, it measures them.
struct Carver {
    uintptr_t next;

    template <class T>
    T* take(size_t count) {
        T* part = reinterpret_cast<T*>(next);
        next += (count * sizeof(T) + 255) / 256 * 256;
        return part;
    }
};

template <class Kernel, class Job>
bool launch(Kernel* kernel, dim3 grid, int threads, Job& job, cudaStream_t stream) {
    void* arguments[] = {&job};
    return cudaLaunchKernel(kernel, grid, dim3(threads), arguments, 0, stream) == cudaSuccess;
}

class SelectPlugin : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
public:
    explicit SelectPlugin(const Fields& fields) : fields_(fields) {}

    IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
        if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
        if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
        return static_cast<IPluginV3OneCore*>(this);
    }
    IPluginV3* clone() noexcept override { return new (std::nothrow) SelectPlugin(fields_); }
    IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
    const char* getPluginName() const noexcept override { return NAME; }
    const char* getPluginVersion() const noexcept override { return VERSION; }
    const char* getPluginNamespace() const noexcept override { return ""; }
    int32_t getNbOutputs() const noexcept override { return OUTPUTS; }
    const PluginFieldCollection* getFieldsToSerialize() noexcept override { return listing_.of(fields_); }

    int32_t getOutputDataTypes(DataType* types, int32_t, const DataType*, int32_t) const noexcept override {
        for (int output = 0; output < OUTPUTS; ++output) types[output] = OUTPUT_TYPES[output];
        return 0;
    }

    int32_t getOutputShapes(const DimsExprs* inputs, int32_t, const DimsExprs*, int32_t, DimsExprs* outputs,
                            int32_t, IExprBuilder& builder) noexcept override {
        for (int output = 0; output < OUTPUTS; ++output) {
            outputs[output].nbDims = 2;
            outputs[output].d[0] = inputs[0].d[0];
            outputs[output].d[1] = builder.constant(output == 0 ? 1 : fields_.rows);
        }
        outputs[1].d[outputs[1].nbDims++] = builder.constant(4);
        return 0;
    }

    bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors, int32_t inputs,
                                   int32_t) noexcept override {
        const PluginTensorDesc& tensor = tensors[position].desc;
        if (tensor.format != TensorFormat::kLINEAR) return false;
        if (position >= inputs) return tensor.type == OUTPUT_TYPES[position - inputs];
        return position < inputs - CONSTANT_INPUTS ? element_of(tensor.type) >= 0
                                                   : tensor.type == DataType::kINT32;
    }

    int32_t configurePlugin(const DynamicPluginTensorDesc*, int32_t inputs, const DynamicPluginTensorDesc*,
                            int32_t) noexcept override {
        return inputs == fields_.tensor_count + CONSTANT_INPUTS ? 0 : 1;
    }

    // The kernels check no bounds, so tensors that are too small for the head are refused here.
    int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t count, const PluginTensorDesc*,
                          int32_t) noexcept override {
        if (count != fields_.tensor_count + CONSTANT_INPUTS) return 1;
        for (int input = 0; input < fields_.tensor_count; ++input) {
            if (frame_elements(inputs[input].dims) < fields_.reach[input]) return 1;
        }
        return fields_.head.score_rule == ScoreRule::TREE && tree_groups(inputs[count - 1].dims) < 1;
    }

    size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t, const DynamicPluginTensorDesc*,
                            int32_t) const noexcept override {
        Carver carver{0};
        SelectJob job{};
        lay_out(job, inputs[0].max.d[0], carver);
        return carver.next;
    }

    int32_t enqueue(const PluginTensorDesc* described, const PluginTensorDesc*, const void* const* inputs,
                    void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
        const int frames = described[0].dims.d[0], tensors = fields_.tensor_count;
        Carver carver{reinterpret_cast<uintptr_t>(workspace)};
        SelectJob job{};
        StartJob start = lay_out(job, frames, carver);
        for (int index = 0; index < tensors; ++index) {
            const PluginTensorDesc& tensor = described[index];
            job.tensors[index] = {inputs[index], frame_elements(tensor.dims),
                                  Element(element_of(tensor.type))};
        }
        job.wanted = fields_.filters_classes ? static_cast<const int32_t*>(inputs[tensors]) : nullptr;
        job.tree = static_cast<const int32_t*>(inputs[tensors + 1]);
        job.tree_groups = tree_groups(described[tensors + 1].dims);
        job.out_counts = static_cast<int32_t*>(outputs[0]);
        job.out_boxes = static_cast<Box*>(outputs[1]);
        job.out_scores = static_cast<float*>(outputs[2]);
        job.out_labels = static_cast<int32_t*>(outputs[3]);
        job.rows = fields_.rows;
        job.clears_unused_rows = true;
        job.head = fields_.head;
        return !(launch(start_select, dim3(1), WARP, start, stream) &&
                 launch(decode, dim3(job.head.tile_count, frames), DECODE_THREADS, job, stream) &&
                 launch(nms, dim3(frames), NMS_THREADS, job, stream));
    }

private:
    static int32_t frame_elements(const Dims& dims) {
        int64_t elements = 1;
        for (int axis = 1; axis < dims.nbDims; ++axis) elements *= dims.d[axis];
        return int32_t(elements);
    }

    // The table ends with where each group starts, and where the last one stops.
    int32_t tree_groups(const Dims& table) const {
        const Head& head = fields_.head;
        return table.d[0] - 3 * head.class_channels - (head.is_mapped ? head.label_count : 0) - 1;
    }

    StartJob lay_out(SelectJob& job, size_t frames, Carver& carver) const {
        Thresholds* thresholds = carver.take<Thresholds>(1);
        job.thresholds = thresholds;
        job.key_counts = carver.take<uint32_t>(frames);
        job.keys = carver.take<Key>(frames * fields_.head.key_capacity);
        job.boxes = carver.take<Box>(frames * fields_.head.box_count);
        job.kept_keys = carver.take<Key>(frames * fields_.rows);
        job.kept_boxes = carver.take<Box>(frames * fields_.rows);
        return {fields_.thresholds, thresholds, job.key_counts, int32_t(frames)};
    }

    Fields fields_;
    FieldListing listing_;
};

class SelectCreator : public IPluginCreatorV3One {
public:
    const char* getPluginName() const noexcept override { return NAME; }
    const char* getPluginVersion() const noexcept override { return VERSION; }
    const char* getPluginNamespace() const noexcept override { return ""; }
    const PluginFieldCollection* getFieldNames() noexcept override { return names_; }

    IPluginV3* createPlugin(const char*, const PluginFieldCollection* given,
                            TensorRTPhase) noexcept override {
        Fields fields{};
        if (!given || !fields.read(*given)) return nullptr;
        if (replacement_thresholds) {
            fields.thresholds = *replacement_thresholds;
            fields.thresholds.max_det = std::min(fields.thresholds.max_det, fields.rows);
            fields.filters_classes = false;
        }
        return new (std::nothrow) SelectPlugin(fields);
    }

private:
    Fields blank_{};
    FieldListing listing_;
    const PluginFieldCollection* names_ = listing_.of(blank_);
};

SelectCreator creator;

// Triton and DeepStream take plugins through LD_PRELOAD, and never ask for getCreators. Hosts that do ask
// register the creator themselves, and would refuse one that is already there.
bool register_if_preloaded() {
    const char* preloaded = std::getenv("LD_PRELOAD");
    Dl_info self{};
    if (!preloaded || !dladdr(&creator, &self)) return false;
    const char* slash = std::strrchr(self.dli_fname, '/');
    if (!std::strstr(preloaded, slash ? slash + 1 : self.dli_fname)) return false;
    void* tensorrt = dlopen(QUOTED(TENSORRT_LIBRARY), RTLD_LAZY);
    auto* registry =
        tensorrt ? reinterpret_cast<IPluginRegistry* (*)()>(dlsym(tensorrt, "getPluginRegistry")) : nullptr;
    return registry && registry()->registerCreator(creator, "");
}

[[maybe_unused]] const bool registered = register_if_preloaded();

}  // namespace

EXPORTED void setLoggerFinder(ILoggerFinder*) {}

EXPORTED IPluginCreatorInterface* const* getCreators(int32_t& count) {
    static IPluginCreatorInterface* const creators[] = {&creator};
    count = 1;
    return creators;
}

// Engines that this thread loads, until it passes null, use these thresholds and no class filter. It lets the
// self-check see a finished engine's weakest boxes, which the engine's own conf would hide.
EXPORTED void edge_yolo_load_with(const Thresholds* thresholds) { replacement_thresholds = thresholds; }

}  // namespace edge_yolo
