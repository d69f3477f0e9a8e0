version: 1
family: rt-detr
task: detect
head: corners boxes, product scores, no NMS
classes: 5
names: [a, b, c, d, e]
imgsz: 96x128
resize: stretch
channels: rgb
scale: 0.00392156862745098
mean: [0.5, 0.4, 0.3]
std: [0.9, 0.9, 0.9]
pad: 114.0
fits: false
batches: false
strides: null
anchors: null
boxes: 40
conf: 0.25
iou: 0.7
licence: null
evidence:
- The input 'size' is taken for a size or a scale, and is fixed at 1.
- On probe pictures, the outputs hold 40 queries as corners in fractions, with class scores.
- 'The built-in TopK is cut, and leaves these defaults: max_det 40, multi_label True.'
- 'Input, assumed: RGB order; stretch.'
