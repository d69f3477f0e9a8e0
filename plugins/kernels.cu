// The module that pycuda loads. The TensorRT plugin includes the same decode and NMS.
#include "decode.cuh"
#include "extras.cuh"
#include "letterbox.cuh"
#include "nms.cuh"
#include "resample.cuh"
