// What the decode and NMS kernels are told, and how they read a head's values.
//
// ops/packed_head.py and backends/gpu/cuda/kernels.py write these structs, and a test holds their offsets to this file.
// All arithmetic is FP32. Compile with --fmad=false, so that it rounds as NumPy does.
#pragma once

#include <cuda_fp16.h>
#include <math.h>
#include <stdint.h>

namespace edge_yolo {

constexpr int MAX_CANDIDATES = 30000;
constexpr int MAX_GRIDS = 32;  // these two keep a job within the 4 KB of a kernel's arguments
constexpr int MAX_TENSORS = 16;
constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// In the order of core/head.py, which gives each rule's arithmetic.
enum class BoxRule : int32_t {
    ANCHOR_EXP,
    ANCHOR_SQUARE,
    CELL_EXP,
    CELL_SQUARE,
    CELL_LINEAR,
    DISTANCES,
    CENTRE_SIZE,
    CORNERS
};
enum class ScoreRule : int32_t { SIGMOID, SOFTMAX, TREE, PRODUCT, LABELLED };
enum class ExtraRule : int32_t {
    POINTS_DOUBLED,
    POINTS_CENTRED,
    POINTS_SHIFTED,
    POINTS_ANCHORED,
    POINTS_DECODED,
    ANGLE_SIGMOID,
    ANGLE_RADIANS,
    MASK_WEIGHTS
};
enum class Element : int32_t { FLOAT32, FLOAT16, INT32, INT64 };

struct Field {
    int32_t tensor;  // negative: the head has no such field
    int32_t offset, channel_step, cell_step;
};

// One anchor of one level. A tile is WARP neighbouring cells of one grid.
struct Grid {
    Field box, classes, objectness;
    int32_t first_box, first_tile, cells, columns;
    float stride_xy[2], anchor_px[2], centre_gain;
};

struct Head {
    int32_t grid_count, box_count, tile_count;
    int32_t class_channels, label_count, label_bits;
    BoxRule box_rule;
    ScoreRule score_rule;
    int32_t nms, bins;
    int32_t is_mapped;     // a WordTree whose labels are chosen nodes
    int32_t key_capacity;  // holds every pair that the head can give, or at least 2 * MAX_CANDIDATES
    Grid grids[MAX_GRIDS];
};

// Keypoints, an angle or mask weights. All zero for plain detection, which is all that the plugin does.
struct Extra {
    ExtraRule rule;
    int32_t channels, point_values;
    int32_t rotated_nms;  // takes the place of head.nms
    int32_t prototypes, rows, columns, stride;  // their tensor, and its grid
    Field fields[MAX_GRIDS];                    // one for each of the head's grids
};

// Where the kept boxes' extra values go. It is read through a pointer, since it moves when max_det grows.
struct ExtraRows {
    float* values;  // `rows` x channels for each frame
    int32_t rows;
};

struct Tensor {
    const void* values;
    int32_t frame_step;
    Element element;
};

struct Thresholds {
    float conf;
    float logit_gate;  // no logit at or below this has a sigmoid above conf
    float iou, hier;
    int32_t max_det, multi_label, agnostic;
};

// A candidate: its score's inverted bits, then its box number, then its label. Smaller is better, and no two
// are equal, so sorting gives ops/scores.py's order whatever order the threads found them in.
using Key = unsigned long long;

struct alignas(16) Box {
    float x1, y1, x2, y2;
};

// A rotated box as the mean and covariance of its area.
struct alignas(16) Gaussian {
    float x, y, spread;  // spread is xx + yy
    int32_t label;
    float xx, yy, xy, root_determinant;
};

// Every array holds one share for each frame.
struct SelectJob {
    const Thresholds* thresholds;
    const int32_t* wanted;  // one flag for each label, shared by the frames; null for all
    const int32_t* tree;    // see Tree in scores.cuh; shared too

    uint32_t* key_counts;  // zero at launch; ends as the number that passed, stored or not
    Key* keys;             // head.key_capacity
    Box* boxes;            // head.box_count; only boxes with a candidate are written
    Key* kept_keys;        // `rows`
    Box* kept_boxes;       // `rows`

    int32_t* out_counts;
    int32_t* out_overflowed;  // may be null
    Box* out_boxes;           // `rows`, in network pixels, best first
    float* out_scores;        // `rows`
    int32_t* out_labels;      // `rows`

    Gaussian* ranked;            // `rows`, for rotated NMS: every candidate so far, best first
    const ExtraRows* out_extras;
    float* out_logits;  // as many as the prototypes have values; see extras.cuh

    int32_t rows;             // no fewer than can be kept
    int32_t clears_unused_rows;
    int32_t tree_groups;  // runs of siblings

    Tensor tensors[MAX_TENSORS];
    Head head;
    Extra extra;
};

__device__ inline Key make_key(const Head& head, float score, int box, int label) {
    return Key(~__float_as_uint(score)) << 32 | uint32_t(box) << head.label_bits | uint32_t(label);
}
__device__ inline float score_of(Key key) { return __uint_as_float(~uint32_t(key >> 32)); }
__device__ inline int box_of(const Head& head, Key key) { return uint32_t(key) >> head.label_bits; }
__device__ inline int label_of(const Head& head, Key key) { return key & ((1u << head.label_bits) - 1); }

__device__ inline int grid_of(const Head& head, int box) {
    int index = 0;
    while (index + 1 < head.grid_count && head.grids[index + 1].first_box <= box) ++index;
    return index;
}

template <class T>
struct TypedChannels {
    const T* first;
    int step;
    __device__ float operator[](int channel) const { return float(first[channel * step]); }
};

// One box's run of channels in a field.
class Channels {
public:
    __device__ Channels(const SelectJob& job, const Field& field, int frame, int cell)
        : tensor_(job.tensors[field.tensor]),
          first_(int64_t(frame) * tensor_.frame_step + field.offset + cell * field.cell_step),
          step_(field.channel_step) {}

    // Loops go inside `use`: with no branch between its loads, they are all in flight at once.
    template <class Use>
    __device__ auto typed(Use use) const {
        if (tensor_.element == Element::FLOAT32) return use(as<float>());
        if (tensor_.element == Element::FLOAT16) return use(as<__half>());
        return tensor_.element == Element::INT32 ? use(as<int32_t>()) : use(as<int64_t>());
    }

    __device__ float operator[](int channel) const {
        return typed([=](auto values) { return values[channel]; });
    }

private:
    template <class T>
    __device__ TypedChannels<T> as() const {
        return {static_cast<const T*>(tensor_.values) + first_, step_};
    }

    const Tensor& tensor_;
    int64_t first_;
    int step_;
};

__device__ inline float sigmoid(float logit) { return 1.f / (1.f + expf(-logit)); }
__device__ inline int lane_id() { return threadIdx.x % WARP; }
__device__ inline int warp_id() { return threadIdx.x / WARP; }

template <class T>
__device__ T warp_sum(T value) {
    for (int gap = WARP / 2; gap; gap /= 2) value += __shfl_xor_sync(ALL_LANES, value, gap);
    return value;
}

}  // namespace edge_yolo
