// Frames to the network's NCHW input, in one pass. Matches ops/letterbox.py and core/colour.py bit for bit.
//
// One thread makes one pixel of the input, so stores are coalesced. A frame is three channels, each with its
// own origin and steps, which covers BGR, BGRx, NV12, I420 and any stride. Which source pixels to blend, and
// the padding, come as tables (backends/gpu/cuda/letterbox.py): OpenCV derives them in double precision,
// which a Jetson is slow at, and a table can point into a frame of which only some rows were uploaded.
//
// Launch: blocks of LETTERBOX_COLUMNS x LETTERBOX_ROWS threads over width x height x frames.
#pragma once

#include <cuda_fp16.h>
#include <stdint.h>

namespace edge_yolo {

constexpr int LETTERBOX_COLUMNS = 64;
constexpr int LETTERBOX_ROWS = 4;

struct Channel {
    const uint8_t* origin;
    int64_t row_step;
    int64_t pixel_step;
};

struct Source {
    Channel channels[3];  // B, G, R or Y, U, V
    float yuv_to_bgr[3][4];
    int32_t is_yuv;
    int32_t chroma_ties_to_even;  // OpenCV halves a two-channel plane by a plain mean, rounded this way
};

// Two source rows or columns, with weights that add up to 2048. `first` is negative in the padding.
struct alignas(16) Tap {
    int32_t first, second, first_weight, second_weight;
};

struct LetterboxJob {
    const Source* sources;
    const Tap* taps;  // for each frame: rows, then columns, of channel 0; then the same for channels 1 and 2
    void* tensor;
    int32_t taps_per_frame;
    int32_t height, width;
    int32_t is_half, is_rgb;
    float pad, scale;
};

__device__ inline int blend_columns(const Channel& channel, int row, const Tap& columns) {
    const uint8_t* line = channel.origin + row * channel.row_step;
    int sum = __ldg(line + columns.first * channel.pixel_step) * columns.first_weight;
    if (columns.second_weight)
        sum += __ldg(line + columns.second * channel.pixel_step) * columns.second_weight;
    return sum;
}

// The shifts, and the bits that they lose, are those of OpenCV's 8-bit INTER_LINEAR.
__device__ inline float sample(const Channel& channel, const Tap& rows, const Tap& columns,
                               bool ties_to_even) {
    const int upper = blend_columns(channel, rows.first, columns) >> 4;
    const int lower = rows.second_weight ? blend_columns(channel, rows.second, columns) >> 4 : 0;
    const int quarters = (upper * rows.first_weight >> 16) + (lower * rows.second_weight >> 16);
    return ties_to_even ? rintf(quarters * 0.25f) : (quarters + 2) >> 2;
}

__device__ inline float convert(const float (&gains)[4], float y, float u, float v) {
    return rintf(fminf(fmaxf(gains[0] * y + gains[1] * u + gains[2] * v + gains[3], 0.f), 255.f));
}

// This thread's pixel. `sample` blends one channel by a row's and a column's entry in the tables.
template <class Entry, class Sample>
__device__ inline void fill_pixel(const LetterboxJob& job, Sample sample) {
    const int x = blockIdx.x * LETTERBOX_COLUMNS + threadIdx.x;
    const int y = blockIdx.y * LETTERBOX_ROWS + threadIdx.y;
    const int frame = blockIdx.z;
    if (x >= job.width || y >= job.height) return;

    const Source& source = job.sources[frame];
    const Entry* taps = reinterpret_cast<const Entry*>(job.taps) + frame * job.taps_per_frame;
    const Entry* chroma_taps = taps + job.height + job.width;
    const Entry rows = taps[y], columns = taps[job.height + x];
    const Entry chroma_rows = chroma_taps[y], chroma_columns = chroma_taps[job.height + x];

    float bgr[3] = {job.pad, job.pad, job.pad};
    if (rows.first >= 0 && columns.first >= 0) {
        const float a = sample(source.channels[0], rows, columns, false);
        const float b = sample(source.channels[1], chroma_rows, chroma_columns, source.chroma_ties_to_even);
        const float c = sample(source.channels[2], chroma_rows, chroma_columns, source.chroma_ties_to_even);
        bgr[0] = source.is_yuv ? convert(source.yuv_to_bgr[0], a, b, c) : a;
        bgr[1] = source.is_yuv ? convert(source.yuv_to_bgr[1], a, b, c) : b;
        bgr[2] = source.is_yuv ? convert(source.yuv_to_bgr[2], a, b, c) : c;
    }
#pragma unroll
    for (int colour = 0; colour < 3; ++colour) {
        const int plane = frame * 3 + (job.is_rgb ? 2 - colour : colour);
        const size_t at = (size_t(plane) * job.height + y) * job.width + x;
        const float value = bgr[colour] * job.scale;
        if (job.is_half) {
            static_cast<__half*>(job.tensor)[at] = __float2half(value);
        } else {
            static_cast<float*>(job.tensor)[at] = value;
        }
    }
}

extern "C" __global__ void __launch_bounds__(LETTERBOX_COLUMNS* LETTERBOX_ROWS)
    letterbox(const LetterboxJob __grid_constant__ job) {
    fill_pixel<Tap>(job, [](const Channel& channel, const Tap& rows, const Tap& columns, bool ties_to_even) {
        return sample(channel, rows, columns, ties_to_even);
    });
}

}  // namespace edge_yolo
