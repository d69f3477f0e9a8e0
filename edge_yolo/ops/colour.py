"""Any frame as BGR. `Frame.bgr` replaces this."""

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.frame import Frame
from edge_yolo.core.spec import Size


def to_bgr(frame: Frame, size: Size | None = None, *, exact: bool = True) -> NDArray[np.uint8]:
    return frame.bgr(size, exact=exact, copy=False)
