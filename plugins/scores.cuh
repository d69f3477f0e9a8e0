// One box's class scores, by each ScoreRule. Matches ops/scores.py.
//
// A whole warp works on one box, with its lanes across the classes. NaN never passes, nor wins a box.
#pragma once

#include "head.cuh"

namespace edge_yolo {

// core/head.py's arrays, end to end. TensorRT times a plugin on made-up inputs, this table among them, so
// each index is kept in range, and each step must lead away from the roots or towards them, as in a real tree.
class Tree {
public:
    struct Span {
        int start, stop;
    };

    __device__ explicit Tree(const SelectJob& job)
        : nodes_(job.head.class_channels),
          groups_(job.tree_groups),
          parents_(job.tree),
          group_of_(parents_ + nodes_),
          child_group_(group_of_ + nodes_),
          mapped_(child_group_ + nodes_),
          group_starts_(mapped_ + (job.head.is_mapped ? job.head.label_count : 0)) {}

    __device__ int node_of(int label) const { return clamp(mapped_[label], 0, nodes_ - 1); }
    __device__ int group_of(int node) const { return clamp(group_of_[node], 0, groups_ - 1); }

    // Negative for a root.
    __device__ int parent(int node) const { return parents_[node] < node ? parents_[node] : -1; }

    // Negative for a leaf.
    __device__ int child_group(int node, int own_group) const {
        const int group = child_group_[node];
        return own_group < group && group < groups_ ? group : -1;
    }

    __device__ Span siblings(int group) const {
        const int start = clamp(group_starts_[group], 0, nodes_ - 1);
        return {start, clamp(group_starts_[group + 1], start + 1, nodes_)};
    }

private:
    __device__ static int clamp(int value, int low, int high) { return min(max(value, low), high); }

    int nodes_, groups_;
    const int32_t *parents_, *group_of_, *child_group_, *mapped_, *group_starts_;
};

struct Best {
    float value;
    int index;
};

// The largest of value(start) ... value(stop - 1), the first among equals. Every lane gets the answer.
template <class Value>
__device__ Best warp_best(int start, int stop, Value value) {
    Best best{-INFINITY, start};
    for (int index = start + lane_id(); index < stop; index += WARP) {
        const float own = value(index);
        if (own > best.value) best = {own, index};
    }
    for (int gap = WARP / 2; gap; gap /= 2) {
        const Best other{__shfl_xor_sync(ALL_LANES, best.value, gap),
                         __shfl_xor_sync(ALL_LANES, best.index, gap)};
        if (other.value > best.value || (other.value == best.value && other.index < best.index)) best = other;
    }
    return best;
}

// softmax(logits[i]) is expf(logits[i] - top.value) / total. Any NaN makes the total NaN.
struct Softmax {
    Best top;
    float total;
};

__device__ inline Softmax warp_softmax(const Channels& logits, int start, int stop) {
    // NumPy's argmax stops at a NaN, and the walk's answer for such a box follows it.
    const Best top = warp_best(start, stop, [&](int index) {
        const float logit = logits[index];
        return logit == logit ? logit : INFINITY;
    });
    float total = 0.f;
    for (int index = start + lane_id(); index < stop; index += WARP) total += expf(logits[index] - top.value);
    return {top, warp_sum(total)};
}

__device__ inline int walk(const Tree& tree, const Channels& logits, float hier) {
    float absolute = 1.f, certainty = 1.f;
    for (int group = 0, node = 0;;) {
        const auto [start, stop] = tree.siblings(group);
        const Softmax siblings = warp_softmax(logits, start, stop);
        absolute *= 1.f / siblings.total;
        certainty *= absolute;
        const bool sure = certainty > hier;
        if (sure || group == 0) node = siblings.top.index;
        group = sure ? tree.child_group(node, group) : -1;
        if (group < 0) return node;
    }
}

// One lane's work: the product of the sibling softmaxes from a node up to its root.
__device__ inline float absolute_probability(const Tree& tree, const Channels& channels, int leaf) {
    return channels.typed([&](auto logits) {
        float probability = 1.f;
        for (int node = leaf; node >= 0; node = tree.parent(node)) {
            const auto [start, stop] = tree.siblings(tree.group_of(node));
            float top = -INFINITY, total = 0.f;
            for (int sibling = start; sibling < stop; ++sibling) top = fmaxf(top, logits[sibling]);
            for (int sibling = start; sibling < stop; ++sibling) total += expf(logits[sibling] - top);
            probability *= expf(logits[node] - top) / total;
        }
        return probability;
    });
}

__device__ inline bool holds_logits(ScoreRule rule) {
    return rule != ScoreRule::PRODUCT && rule != ScoreRule::LABELLED;
}

// Calls emit(key) once, in some lane, for each of the box's wanted labels that scores above conf.
template <class Emit>
__device__ void score_box(const SelectJob& job, const Thresholds& limits, const Grid& grid, int frame,
                          int cell, Emit emit) {
    const Head& head = job.head;
    const ScoreRule rule = head.score_rule;
    const Channels classes(job, grid.classes, frame, cell);
    float objectness = 1.f;
    if (grid.objectness.tensor >= 0) {
        objectness = Channels(job, grid.objectness, frame, cell)[0];
        if (holds_logits(rule)) objectness = sigmoid(objectness);
    }
    // YOLOv1's class values may exceed 1, so its objectness is no bound.
    if (rule != ScoreRule::PRODUCT && !(objectness > limits.conf)) return;

    const auto offer = [&](int label, float score) {
        if (score > limits.conf && (!job.wanted || job.wanted[label])) {
            emit(make_key(head, score, grid.first_box + cell, label));
        }
    };
    if (rule == ScoreRule::LABELLED) {
        const float label = classes[0];
        if (lane_id() == 0 && label >= 0.f && label < head.class_channels) offer(int(label), objectness);
        return;
    }
    if (rule == ScoreRule::TREE && !head.is_mapped) {
        const int node = walk(Tree(job), classes, limits.hier);
        if (lane_id() == 0) offer(node, objectness);
        return;
    }

    Softmax softmax{};
    if (rule == ScoreRule::SOFTMAX) softmax = warp_softmax(classes, 0, head.class_channels);
    // Labels compete on their rank, so that a sigmoid is taken only of a logit that may pass.
    const auto rank = [&](int label) {
        if (rule == ScoreRule::TREE) {
            const Tree tree(job);
            return absolute_probability(tree, classes, tree.node_of(label));
        }
        const float value = classes[label];
        if (rule == ScoreRule::SOFTMAX) return expf(value - softmax.top.value) / softmax.total;
        return rule == ScoreRule::PRODUCT ? value * objectness : value;
    };
    const auto offer_ranked = [&](int label, float value) {
        if (rule != ScoreRule::SIGMOID) {
            offer(label, rule == ScoreRule::PRODUCT ? value : value * objectness);
        } else if (value > limits.logit_gate) {
            offer(label, sigmoid(value) * objectness);
        }
    };
    if (limits.multi_label) {
        for (int label = lane_id(); label < head.label_count; label += WARP) offer_ranked(label, rank(label));
    } else {
        const Best best = warp_best(0, head.label_count, rank);
        if (lane_id() == 0) offer_ranked(best.index, best.value);
    }
}

}  // namespace edge_yolo
