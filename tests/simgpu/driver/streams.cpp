// Streams, events and graphs. A wait runs the work that it depends on, and nothing else.
#include <chrono>
#include <deque>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "simulation.h"

using Clock = std::chrono::steady_clock;

struct CUgraph_st {
    std::vector<Work> nodes;
    bool spoiled = false;
};
struct CUgraphExec_st {
    std::shared_ptr<std::vector<Work>> nodes;
};

// Never deleted: as in CUDA, work outlives the stream that it was queued on.
struct CUstream_st {
    bool non_blocking = false;
    std::deque<Work> queue;
    size_t queued = 0, completed = 0;
    CUgraph capture = nullptr;
};

namespace {
struct Mark {
    CUstream stream;
    size_t position;
};

auto& streams = *new std::set<CUstream>;
CUstream_st& default_stream = *new CUstream_st;
thread_local CUstream capturing;
std::mutex gpu_lock;

CUstream resolved(CUstream stream) {
    return size_t(stream) <= size_t(CU_STREAM_PER_THREAD) ? &default_stream : stream;
}

Mark end_of(CUstream stream) {
    Locked locked(state_lock);
    return {resolved(stream), resolved(stream)->queued};
}

bool reached(Mark mark) {
    Locked locked(state_lock);
    return !mark.stream || mark.stream->completed >= mark.position;
}

CUresult run_to(Mark mark) {
    CUresult failure = CUDA_SUCCESS;
    while (!reached(mark)) {
        std::unique_lock locked(state_lock);
        const Work work = std::move(mark.stream->queue.front());
        mark.stream->queue.pop_front();
        locked.unlock();
        if (const CUresult result = work()) failure = result;
        locked.lock();
        ++mark.stream->completed;
    }
    return failure;
}

// On a thread of its own, so that Ctrl-C reaches the waiting Python code and not the TensorRT double.
CUresult wait_for(Mark mark) {
    CUresult result = CUDA_SUCCESS;
    std::lock_guard exclusive(gpu_lock);
    if (!reached(mark)) std::thread([&] { result = run_to(mark); }).join();
    return result;
}

CUresult refuse_if_captured(CUstream stream, const char* call) {
    Locked locked(state_lock);
    if (!resolved(stream)->capture) return CUDA_SUCCESS;
    stream->capture->spoiled = true;
    return violation(std::string(call) + " on a stream that is being captured",
                     CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

CUresult count_handles(int change) {
    Locked locked(state_lock);
    return simgpu_controls.live_handles += change, CUDA_SUCCESS;
}
}  // namespace

struct CUevent_st {
    bool timed, sleeps;
    Mark mark{};
    std::shared_ptr<Clock::time_point> time;
};

CUresult refuse_during_capture(const char* call) {
    return capturing ? refuse_if_captured(capturing, call) : CUDA_SUCCESS;
}

CUresult enqueue(CUstream handle, Work work) {
    NEED_CONTEXT;
    Locked locked(state_lock);
    const CUstream stream = resolved(handle);
    if (!stream->capture) return stream->queue.push_back(std::move(work)), ++stream->queued, CUDA_SUCCESS;
    if (stream != capturing) return refuse_if_captured(stream, "another thread's work");
    if (stream->capture->spoiled) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    return stream->capture->nodes.push_back(std::move(work)), CUDA_SUCCESS;
}

extern "C" int simgpu_enqueue(CUstream stream, int (*callback)(long), long argument) {
    return enqueue(stream, [=] { return CUresult(callback(argument)); });
}

API cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
    return enqueue(stream, [=] { return function(argument), CUDA_SUCCESS; });
}

extern "C" void simgpu_spoil_capture() { capturing->capture->spoiled = true; }

// Work that nobody waited for would still have run on a real GPU.
extern "C" void simgpu_finish() {
    std::unique_lock locked(state_lock);
    std::vector<Mark> marks{end_of(nullptr)};
    for (CUstream stream : streams) marks.push_back(end_of(stream));
    locked.unlock();
    for (Mark mark : marks) wait_for(mark);
}

API cuStreamCreate(CUstream* stream, unsigned flags) {
    NEED_CONTEXT;
    Locked locked(state_lock);
    streams.insert(*stream = new CUstream_st{flags == CU_STREAM_NON_BLOCKING});
    return count_handles(1);
}

API cuStreamDestroy(CUstream) {
    NEED_CONTEXT;
    NOT_WHILE_CAPTURING;
    return count_handles(-1);
}

API cuStreamSynchronize(CUstream stream) {
    NEED_CONTEXT;
    NOT_WHILE_CAPTURING;
    const CUresult refusal = refuse_if_captured(stream, __func__);
    return refusal ? refusal : wait_for(end_of(stream));
}

API cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    const CUresult refusal = refuse_if_captured(stream, __func__);
    return refusal ? refusal : enqueue(stream, [mark = event->mark] { return run_to(mark); });
}

API cuEventCreate(CUevent* event, unsigned flags) {
    NEED_CONTEXT;
    *event = new CUevent_st{!(flags & CU_EVENT_DISABLE_TIMING), bool(flags & CU_EVENT_BLOCKING_SYNC)};
    return count_handles(1);
}

API cuEventDestroy(CUevent event) {
    NEED_CONTEXT;
    NOT_WHILE_CAPTURING;
    delete event;
    return count_handles(-1);
}

API cuEventRecord(CUevent event, CUstream stream) {
    Locked locked(state_lock);
    if (const CUresult refusal = refuse_if_captured(stream, __func__)) return refusal;
    const auto time = event->time = std::make_shared<Clock::time_point>();
    const CUresult result = enqueue(stream, [time] { return *time = Clock::now(), CUDA_SUCCESS; });
    return event->mark = end_of(stream), result;
}

// With CU_EVENT_RECORD_EXTERNAL the event becomes a node, and each launch of the graph records it anew.
API cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
    if (!flags) return cuEventRecord(event, stream);
    Locked locked(state_lock);
    if (!resolved(stream)->capture) return violation("CU_EVENT_RECORD_EXTERNAL outside a capture");
    return enqueue(stream, [event] {
        return event->time = std::make_shared<Clock::time_point>(Clock::now()), CUDA_SUCCESS;
    });
}

API cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    Locked locked(state_lock);
    *status = resolved(stream)->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

API cuEventSynchronize(CUevent event) {
    NEED_CONTEXT;
    NOT_WHILE_CAPTURING;
    simgpu_controls.spinning_waits += !event->sleeps;
    return wait_for(event->mark);
}

API cuEventElapsedTime(float* milliseconds, CUevent start, CUevent stop) {
    if (!start->timed || !stop->timed || !start->time || !stop->time) return CUDA_ERROR_INVALID_HANDLE;
    if (!reached(start->mark) || !reached(stop->mark)) return CUDA_ERROR_NOT_READY;
    return *milliseconds = std::chrono::duration<float, std::milli>(*stop->time - *start->time).count(),
           CUDA_SUCCESS;
}

// CUDA 13's header renames the call. Drivers keep the old name too, which is the only one on JetPack 6.
#ifdef cuEventElapsedTime
#undef cuEventElapsedTime
API cuEventElapsedTime(float* milliseconds, CUevent start, CUevent stop) {
    return cuEventElapsedTime_v2(milliseconds, start, stop);
}
#endif

API cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    NEED_CONTEXT;
    NOT_WHILE_CAPTURING;
    Locked locked(state_lock);
    if (const CUresult refusal = refuse_if_captured(stream, __func__)) return refusal;
    if (mode != CU_STREAM_CAPTURE_MODE_THREAD_LOCAL || !resolved(stream)->non_blocking) {
        return violation(
            "a capture must be thread-local and on a non-blocking stream, or other threads can spoil it");
    }
    stream->capture = new CUgraph_st;
    return capturing = stream, ++simgpu_controls.captures, CUDA_SUCCESS;
}

API cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    Locked locked(state_lock);
    if (stream != capturing) return CUDA_ERROR_ILLEGAL_STATE;
    std::unique_ptr<CUgraph_st> recorded(stream->capture);
    stream->capture = nullptr, capturing = nullptr, *graph = nullptr;
    if (recorded->spoiled) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    return *graph = recorded.release(), count_handles(1);
}

API cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    NEED_CONTEXT;
    *executable = new CUgraphExec_st{std::make_shared<std::vector<Work>>(graph->nodes)};
    return count_handles(1);
}

API cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    Locked locked(state_lock);
    ++simgpu_controls.graph_launches;
    return enqueue(stream, [nodes = executable->nodes] {
        for (const Work& node : *nodes) {
            if (const CUresult failure = node()) return failure;
        }
        return CUDA_SUCCESS;
    });
}

API cuGraphDestroy(CUgraph graph) { return delete graph, count_handles(-1); }
API cuGraphExecDestroy(CUgraphExec executable) { return delete executable, count_handles(-1); }
