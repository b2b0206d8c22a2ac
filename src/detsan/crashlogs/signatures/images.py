"""Error messages about an image's dtype and channels, and about files that cannot be read."""

from dataclasses import replace

from detsan.crashlogs.signatures.signature import Cause, Signature, proven_while_loading

_NAMES_AN_IMAGE = r"img|image|imread|pixel|frame|\bim0?s?\b"
_NOT_FLOAT32 = Cause(
    "image-range",
    "the images do not have the dtype of the model's weights",
    why="A convolution needs its input and its weights in the same dtype.",
    help="Convert the images with .float(), or with .half() for a model in half precision.",
)
_DOUBLE = replace(
    _NOT_FLOAT32,
    message="the images are float64, and the model's weights are not",
    help="Convert the images with .float(). Arithmetic with a NumPy array gives float64.",
)
_INTEGER = replace(
    _NOT_FLOAT32,
    message="the images are uint8, and the model needs floats",
    help="Convert the images with .float() / 255, or with ToDtype(torch.float32, scale=True).",
)
CHANNELS = Cause(
    "image-range",
    "an image does not have the number of channels that the model takes",
    why="A gray image has one channel and a PNG may have four, where most models take three.",
    help='Read images with Image.open(path).convert("RGB"), or decode_image(path, mode="RGB").',
)
READER_GAVE_NONE = Cause(
    "image-missing",
    "an image reader returned None, as cv2.imread does for a missing or corrupt file",
    in_dataset=True,
    why="The reader raises nothing, so the first use of its result fails instead.",
    help="Check the path, its extension and its case. Raise an error where the reader gives None.",
)
_IMAGE = ".jpg|.jpeg|.png|.tif|.bmp|.webp|.dcm"
_MISSING = Cause(
    "image-missing",
    "an image listed in the annotations does not exist",
    in_dataset=True,
    help="Compare the path with the disk: its folder, its case and its suffix. Remove the "
    "image's annotations only if the file is really gone.",
)
_UNREADABLE = Cause("image-unreadable", "an image file is truncated or corrupt", in_dataset=True)
_EMPTY_FOR_OPENCV = replace(
    READER_GAVE_NONE,
    message="OpenCV got an empty image, as after cv2.imread of a missing file",
    help="Check the path, its extension and its case, and that the file opens. If the image is a "
    "crop, check that the crop has an area.",
)
_NONE_USED = (
    replace(READER_GAVE_NONE, at_line=_NAMES_AN_IMAGE),
    replace(
        READER_GAVE_NONE,
        while_loading=True,
        in_message="'shape'|'astype'",
        at_line=r"^(?!.*(?:target|label|box))",
        if_pasted=True,
    ),
)

PIXELS = [
    Signature(
        [
            "Input type (torch.cuda.DoubleTensor) and",
            "Input type (torch.DoubleTensor) and",
            "Input type (double) and",
        ],
        _DOUBLE,
    ),
    Signature(
        [
            "Input type (torch.cuda.ByteTensor) and",
            "Input type (torch.ByteTensor) and",
            "Input type (unsigned char) and",
            "expected scalar type Byte but found Float",
        ],
        _INTEGER,
    ),
    Signature(["Input type (...) and ... type (...) should be the same"], _NOT_FLOAT32),
    Signature(
        [
            "expected scalar type Double but found Float",
            "expected scalar type Float but found Double",
            "Expected object of scalar type Double but got scalar type Float",
            "Expected object of scalar type Float but got scalar type Double",
            "must have the same dtype, but got Double and Float",
            "Found dtype Double but expected Float",
        ],
        replace(_DOUBLE, in_traceback=("conv|batch_norm",), if_pasted=True, is_final=True),
        Cause(
            "target-malformed",
            "boxes or other targets are float64",
            in_traceback=("loss|box|target",),
            why="A loss needs its predictions and its targets in the same dtype.",
            help="Build the targets with dtype=torch.float32. NumPy's default is float64.",
        ),
    ),
    Signature(
        ["to have {wanted} channels, but got {got} channels instead"],
        replace(CHANNELS, when=lambda wanted, got: wanted == 3 and got <= 4, is_final=True),
        replace(
            CHANNELS,
            message="the model takes $wanted channels, and an image has $got",
            when=lambda wanted, got: max(wanted, got) <= 4,
            why="The first layer is built for one number of channels.",
            help="Read the images with $wanted channels, or build the first layer for $got.",
            is_final=True,
        ),
        replace(
            CHANNELS,
            message="the images have their channels last, and the model takes them first",
            when=lambda wanted, got: wanted <= 4,
            why="NumPy, Pillow and OpenCV give (H, W, C), and torch's layers take (C, H, W).",
            help="Convert each image with .permute(2, 0, 1), or with ToImage().",
            is_final=True,
        ),
        Cause(
            "model-config",
            "a layer takes $wanted channels, and the one before it gives $got",
            why="A convolution is built for one number of input channels.",
            help="Give this layer in_channels=$got, or change the layer before it. After a change "
            "of backbone, the neck needs its channel counts.",
        ),
    ),
    Signature(
        [
            "output with shape [1, {}, {}] doesn't match the broadcast shape [3, ",
            "list of 3d tensors of shape [C, H, W], got torch.Size([{}, {}])",
            "could not be broadcast together with shapes ({},{},4) (3,)",
            "could not be broadcast together with shapes ({},{}) (3,)",
            "could not broadcast input array from shape ({},{},4) into shape ({},{},3)",
            "could not broadcast input array from shape ({},{}) into shape ({},{},3)",
            "Invalid number of channels in input image",
        ],
        CHANNELS,
    ),
    Signature(
        [
            "input.dim() = 2 is not equal to len(dims) = 3",
            "number of dims don't match in permute",
            "axes don't match array",
            "not enough values to unpack (expected 3, got 2)",
        ],
        replace(
            CHANNELS,
            message="an image is gray, and so has no channel axis",
            while_loading=True,
            in_traceback=("2, 0, 1|2,0,1|.shape",),
        ),
    ),
    Signature(
        [
            f"'NoneType' object has no attribute '{name}'"
            for name in "shape astype copy transpose ndim dtype convert".split()
        ],
        *_NONE_USED,
    ),
    Signature(
        [
            "'NoneType' object is not subscriptable",
            "unsupported operand type(s) for /: 'NoneType' and",
        ],
        replace(
            READER_GAVE_NONE,
            in_traceback=("imread|::-1]|img[:|image[:|img[...|image[...|/ 255|/255",),
        ),
    ),
    Signature(
        [
            "should be PIL Image or ndarray. Got <class 'NoneType'>",
            "should be Tensor or ndarray. Got <class 'NoneType'>",
            "expected np.ndarray (got NoneType)",
        ],
        READER_GAVE_NONE,
    ),
]

FILES = [
    Signature(
        [
            "image file is truncated",
            "cannot identify image file",
            "UnidentifiedImageError: ",
            "Error: broken data stream",
            "OSError: Truncated File Read",
            "Unsupported image file. Only jpeg",
            "Image is incomplete or truncated",
            "Error: broken PNG file",
            "Error: unrecognized data stream",
            "Error: decoder error",
            "Error: ...Unsupported image file",
            "Error: ...Not a JPEG file",
            "Error: ...Expected a non empty file",
            "Error: ...Expected a non empty 1-dimensional",
            "Error: ...Out of bound read in decode",
        ],
        *proven_while_loading(_UNREADABLE),
    ),
    Signature(
        ["DecompressionBombError: "],
        *proven_while_loading(
            replace(
                _UNREADABLE,
                message="an image has more pixels than Pillow allows",
                why="The limit guards against files that would fill the memory.",
                help="Cut the image into tiles, or raise PIL.Image.MAX_IMAGE_PIXELS.",
            )
        ),
    ),
    # OpenCV returns None for a missing file and for a corrupt one, and the next call fails.
    Signature(
        [f"(-215:Assertion failed) !{name}.empty()" for name in ("_src", "src", "ssize")],
        _EMPTY_FOR_OPENCV,
        *proven_while_loading(replace(_UNREADABLE, help=_EMPTY_FOR_OPENCV.help)),
    ),
    Signature(
        ["FileNotFoundError: ", "Error: ...[Errno 2] No such file", "Error: Image Not Found"],
        replace(_MISSING, in_message=f"{_IMAGE}|.npy", proves=True, while_loading=True),
        replace(_MISSING, in_message=_IMAGE),
    ),
]
