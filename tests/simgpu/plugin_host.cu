// Drives a plugin through TensorRT's real C++ interfaces, in TensorRT's order, for site/tensorrt/_plugins.py.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

using namespace nvinfer1;

namespace {
template <class Capability>
Capability* capability(IPluginV3* plugin, PluginCapabilityType type) {
    return static_cast<Capability*>(plugin->getCapabilityInterface(type));
}

IPluginV3OneBuild* building(IPluginV3* plugin) {
    return capability<IPluginV3OneBuild>(plugin, PluginCapabilityType::kBUILD);
}
IPluginV3OneRuntime* running(IPluginV3* plugin) {
    return capability<IPluginV3OneRuntime>(plugin, PluginCapabilityType::kRUNTIME);
}

struct Described {
    int32_t type, rank;
    int64_t sides[8];
};

std::vector<PluginTensorDesc> descriptions(const Described* tensors, int count) {
    std::vector<PluginTensorDesc> result(count);
    for (int index = 0; index < count; ++index) {
        result[index].type = DataType(tensors[index].type);
        result[index].format = TensorFormat::kLINEAR;
        result[index].dims.nbDims = tensors[index].rank;
        std::copy_n(tensors[index].sides, 8, result[index].dims.d);
    }
    return result;
}
}  // namespace

extern "C" {

IPluginCreatorV3One* host_creator(const char* library) {
    void* opened = dlopen(library, RTLD_NOW);
    if (!opened || !dlsym(opened, "setLoggerFinder")) return nullptr;
    int32_t count = 0;
    auto* creators =
        reinterpret_cast<IPluginCreatorInterface* const* (*)(int32_t&)>(dlsym(opened, "getCreators"))(count);
    return count == 1 ? static_cast<IPluginCreatorV3One*>(creators[0]) : nullptr;
}

const char* host_name(IPluginCreatorV3One* creator) { return creator->getPluginName(); }
const char* host_version(IPluginCreatorV3One* creator) { return creator->getPluginVersion(); }

IPluginV3* host_create(IPluginCreatorV3One* creator, const PluginField* fields, int count, int phase) {
    const PluginFieldCollection given{count, fields};
    return creator->createPlugin("node", &given, TensorRTPhase(phase));
}

const PluginFieldCollection* host_serialize(IPluginV3* plugin) {
    return running(plugin)->getFieldsToSerialize();
}
IPluginV3* host_attach(IPluginV3* plugin) { return running(plugin)->attachToContext(nullptr); }
void host_destroy(IPluginV3* plugin) { delete plugin; }

// Negative if the plugin refuses the tensors.
int64_t host_workspace(IPluginV3* plugin, const Described* tensors, int inputs, int outputs) {
    std::vector<DynamicPluginTensorDesc> dynamic;
    for (const PluginTensorDesc& tensor : descriptions(tensors, inputs + outputs)) {
        dynamic.push_back({tensor, tensor.dims, tensor.dims, tensor.dims});
    }
    IPluginV3OneBuild* build = building(plugin);
    for (int position = 0; position < inputs + outputs; ++position) {
        if (!build->supportsFormatCombination(position, dynamic.data(), inputs, outputs)) return -1;
    }
    if (build->configurePlugin(dynamic.data(), inputs, dynamic.data() + inputs, outputs)) return -1;
    return build->getWorkspaceSize(dynamic.data(), inputs, dynamic.data() + inputs, outputs);
}

int host_enqueue(IPluginV3* plugin, const Described* tensors, int inputs, int outputs, void** addresses,
                 void* workspace, cudaStream_t stream) {
    const std::vector<PluginTensorDesc> all = descriptions(tensors, inputs + outputs);
    if (running(plugin)->onShapeChange(all.data(), inputs, all.data() + inputs, outputs)) return 1;
    return running(plugin)->enqueue(all.data(), all.data() + inputs, addresses, addresses + inputs, workspace,
                                    stream);
}
}
