// letterbox.cuh's job with Pillow's antialiased filters, which classifiers are trained with. Matches
// ops/letterbox.py, but for a level or two where Pillow's fixed-point weights round the other way.
//
// One thread makes one pixel of the input. A filter is as wide as the reduction, so no table of fixed size
// could hold its weights: a table gives its support, and the weights are worked out as they are used.
//
// Launch: as letterbox.
#pragma once

#include "letterbox.cuh"

namespace edge_yolo {

// `count` source rows or columns from `first`, which is negative in the padding. It is as large as a Tap.
struct alignas(16) Support {
    int32_t first, count;
    float start, step;  // where the first lies on the filter, and how far apart they lie
};

template <bool CUBIC>
__device__ inline float weight_at(const Support& support, int index) {
    const float x = fabsf(support.start + index * support.step);
    if (!CUBIC) return fmaxf(1.f - x, 0.f);
    if (x < 1.f) return (1.5f * x - 2.5f) * x * x + 1.f;
    return x < 2.f ? ((-0.5f * x + 2.5f) * x - 4.f) * x + 2.f : 0.f;
}

// Pillow keeps a byte between its two passes, which clips a cubic's overshoot.
template <bool CUBIC, class Read>
__device__ inline float filtered(const Support& support, Read read) {
    float sum = 0.f, total = 0.f;
    for (int index = 0; index < support.count; ++index) {
        const float weight = weight_at<CUBIC>(support, index);
        sum += weight * read(support.first + index);
        total += weight;
    }
    return fminf(fmaxf(floorf(sum / total + 0.5f), 0.f), 255.f);
}

template <bool CUBIC>
__device__ inline void resample(const LetterboxJob& job) {
    fill_pixel<Support>(job, [](const Channel& channel, const Support& rows, const Support& columns, bool) {
        return filtered<CUBIC>(rows, [&](int row) {
            const uint8_t* line = channel.origin + row * channel.row_step;
            return filtered<CUBIC>(columns, [&](int at) { return __ldg(line + at * channel.pixel_step); });
        });
    });
}

extern "C" __global__ void __launch_bounds__(LETTERBOX_COLUMNS* LETTERBOX_ROWS)
    bilinear(const LetterboxJob __grid_constant__ job) {
    resample<false>(job);
}

extern "C" __global__ void __launch_bounds__(LETTERBOX_COLUMNS* LETTERBOX_ROWS)
    bicubic(const LetterboxJob __grid_constant__ job) {
    resample<true>(job);
}

}  // namespace edge_yolo
