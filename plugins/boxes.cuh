// Raw box values to corners, by each BoxRule. Matches ops/boxes.py.
#pragma once

#include "head.cuh"

namespace edge_yolo {

// The mean of a softmax over `bins` channels.
__device__ inline float expected_bin(const Channels& channels, int first, int bins) {
    return channels.typed([=](auto values) {
        float top = -INFINITY, total = 0.f, weighted = 0.f;
#pragma unroll 8
        for (int bin = 0; bin < bins; ++bin) top = fmaxf(top, values[first + bin]);
#pragma unroll 4
        for (int bin = 0; bin < bins; ++bin) {
            const float weight = expf(values[first + bin] - top);
            total += weight;
            weighted += weight * bin;
        }
        return weighted / total;
    });
}

__device__ inline float distance(const Channels& values, int side, int bins) {
    return bins > 1 ? expected_bin(values, side * bins, bins) : values[side];
}

// One of x1, y1, x2, y2, by `side`, in network pixels. Each needs only its own axis, so four threads share a
// box.
__device__ inline float decode_side(const SelectJob& job, const Grid& grid, int frame, int cell, int side) {
    const Head& head = job.head;
    const BoxRule rule = head.box_rule;
    const Channels values(job, grid.box, frame, cell);
    const int axis = side % 2;
    if (rule == BoxRule::CORNERS) return values[side] * grid.anchor_px[axis];

    const float outward = side < 2 ? -1.f : 1.f;
    const float position = axis ? cell / grid.columns : cell % grid.columns;
    if (rule == BoxRule::DISTANCES) {
        const float origin = position + grid.centre_gain * 0.5f;
        return (origin + outward * distance(values, side, head.bins)) * grid.stride_xy[axis];
    }

    float shift = values[axis], size = values[axis + 2];
    if (rule == BoxRule::CENTRE_SIZE) return (shift + outward * (size * 0.5f)) * grid.anchor_px[axis];
    if (rule == BoxRule::ANCHOR_EXP || rule == BoxRule::ANCHOR_SQUARE) {
        shift = sigmoid(shift) * grid.centre_gain - (grid.centre_gain - 1.f) * 0.5f;
    }
    if (rule == BoxRule::ANCHOR_EXP || rule == BoxRule::CELL_EXP) size = expf(size);
    if (rule == BoxRule::ANCHOR_SQUARE) size = sigmoid(size) * 2.f;
    if (rule == BoxRule::ANCHOR_SQUARE || rule == BoxRule::CELL_SQUARE) size *= size;
    return (position + shift) * grid.stride_xy[axis] + outward * (size * grid.anchor_px[axis] * 0.5f);
}

}  // namespace edge_yolo
