"""Files of several operators."""

import numpy as np
from flatbuffers import flexbuffers

from tests.support.tflite_files import SAME


def write_classifier(f, name):
    """A small network of 12 classes. `name` is that of its first layer."""
    x, kernel = f.input([1, 8, 8, 3]), f.weights([8, 3, 3, 3], 0.3, axis=0)
    options = {"padding": SAME, "strideH": 2, "strideW": 2, "fusedActivationFunction": 1}
    y = f.activation([1, 4, 4, 8], name=name)
    f.add("CONV_2D", [x, kernel, f.bias(8, x, kernel)], y, "Conv2D", **options)
    y = f.add("HARD_SWISH", [y], f.activation([1, 4, 4, 8]))
    inputs = [y, f.weights([12, 128], 0.1), -1]
    y = f.add("FULLY_CONNECTED", inputs, f.activation([1, 12]), "FullyConnected")
    return f.add("SOFTMAX", [y], f.tensor([1, 12], f.dtype, 1 / 256, -128), "Softmax", beta=1.0)


def write_detector(f, regular):
    """The end of an SSD, whose boxes and scores are the inputs."""
    anchors, classes, most = 60, f.between(1, 4), f.between(3, 12)
    codes = f.input([1, anchors, 4])
    scores = f.feed(f.tensor([1, anchors, classes + f.pick(0, 1)], f.dtype, 1 / 256, -128))
    if f.dtype != "float32":
        real = [f.tensor(f.shape(x), "float32") for x in (codes, scores)]
        codes, scores = (
            f.add("DEQUANTIZE", [x], y) for x, y in zip((codes, scores), real, strict=True)
        )
    boxes = f.random.uniform([0, 0, 0.1, 0.1], [1, 1, 0.6, 0.6], (anchors, 4)).astype(np.float32)
    options = {
        "max_detections": most,
        "max_classes_per_detection": 1,
        "detections_per_class": f.pick(2, 100),
        "use_regular_nms": regular,
        "nms_score_threshold": f.pick(0.0, 0.5, 0.96875),
        "nms_iou_threshold": f.pick(0.25, 0.5),
        "num_classes": classes,
        **{"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0},
    }
    inputs = [codes, scores, f.tensor(boxes.shape, "float32", data=boxes)]
    outputs = [f.tensor(shape, "float32") for shape in ([1, most, 4], [1, most], [1, most], [1])]
    return f.add("TFLite_Detection_PostProcess", inputs, outputs, custom=flexbuffers.Dumps(options))
