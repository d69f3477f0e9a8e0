"""How large an input may be. Each limit is well above real use, and is checked before memory is spent."""

from edge_yolo.core.errors import InputError

MAX_PIXELS = 160_000_000  # of a picture or a video frame
PIXEL_ADVICE = f"The limit is {MAX_PIXELS // 10**6} megapixels: scale it down or cut it up."
MAX_SIDE = 16384  # of a size that is written out, as in --imgsz and --fit
MAX_NETWORK_PIXELS = 8192 * 8192

MAX_FILE_BYTES = 2**31 - 2**24  # protobuf's 2 GiB, less room for what preparing adds to a model
MAX_TEXT_BYTES = 2**24  # a cfg, tree, map, names file or label file

MAX_LAYERS = 2_000
MAX_CLASSES = 100_000  # also a tree's nodes

MAX_YAML_BYTES = 2**20
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 100_000  # an alias counts as all that it stands for


def check_pixel_count(origin: object, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(f"{origin}: it declares {width}x{height} pixels. {PIXEL_ADVICE}")


def check_network_size(origin: object, height: int, width: int, batch: int = 1) -> None:
    if max(height, width) > MAX_SIDE or batch * height * width > MAX_NETWORK_PIXELS:
        frames = f"{batch:,} frames of " if batch > 1 else ""
        raise InputError(
            f"{origin}: the network's input is {frames}{height}x{width}. The limits are "
            f"{MAX_NETWORK_PIXELS // 10**6} megapixels and {MAX_SIDE} a side. Use less, with --tile."
        )
