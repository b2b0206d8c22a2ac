"""Error messages about devices, removed names of libraries, and broken installations."""

from functools import partial

from detsan.crashlogs.signatures.signature import Cause, Signature, with_one_cause

_mismatch = partial(with_one_cause, "device-mismatch", proves=True)

DEVICES = [
    _mismatch(
        "the model is on the GPU, and its input is not",
        "Assign the result: images = images.to(device). For a list, move each image.",
        "Input type (torch.FloatTensor) and ... type (torch.cuda.",
        "Input type (torch.HalfTensor) and ... type (torch.cuda.",
        "Input type (torch.FloatTensor) and ... type (MPS",
        "Input type (CPUFloatType) and ... type (CUDA",
    ),
    _mismatch(
        "the input is on the GPU, and a layer of the model is not",
        "Call model.to(device) after you replace any layer. Keep layers in an nn.ModuleList, "
        "since a plain list is not moved.",
        "Input type (torch.cuda...) and ... type (torch.FloatTensor)",
        "Input type (MPS...) and ... type (torch.FloatTensor)",
        "Input type (CUDA...) and ... type (CPU",
    ),
    _mismatch(
        "an index on the GPU is used on a tensor that is on the CPU",
        "Create the indexed tensor with device=index.device, or use index.cpu().",
        "indices should be either on cpu or on the same device",
    ),
    _mismatch(
        "a tensor on the GPU is given to NumPy",
        "Call .detach().cpu() on the tensor first.",
        "device type tensor to numpy",
        "can't convert CUDA tensor to numpy",
    ),
    _mismatch(
        "an operator got tensors on two devices",
        "",
        "Expected all tensors to be on the same device",
        "Tensors of the same index must be on the same device",
        "expected device cuda:{} but got device",
        "expected device cpu but got device",
        "Expected object of backend C... but got backend C",
        "Expected object of device type c... but got device type c",
        "is not on the expected device",
        "to have the same device as tensor for argument",
        "module must have its parameters and buffers on device",
        "rois must be a CUDA tensor",
        "Placeholder storage has not been allocated on MPS device",
    ),
    _mismatch(
        "the checkpoint was saved on a GPU that this machine does not have",
        'Pass map_location="cpu" to torch.load.',
        "Attempting to deserialize object on ...CUDA device",
    ),
]


_REMOVED = "The code was written for an older version of this library."
_NUMPY_1_24 = "int float bool object str complex long unicode".split()
_NUMPY_2 = "float_ Inf NaN Infinity infty string_ unicode_ product alltrue asscalar int0 bool8"
_PILLOW_10 = {"ANTIALIAS": "LANCZOS", "LINEAR": "BILINEAR", "CUBIC": "BICUBIC"}

_removed = partial(with_one_cause, "library-bug", proves=True, why=_REMOVED)
_installed = partial(with_one_cause, "library-bug")

LIBRARIES = [
    _removed(
        "NumPy 1.24 removed aliases such as np.int and np.float",
        "Write int, float or bool in place of np.int, np.float or np.bool. If the line is in "
        "a library, upgrade that library.",
        *(f"module 'numpy' has no attribute '{name}'" for name in _NUMPY_1_24),
        "was a deprecated alias for the builtin",
    ),
    _removed(
        "this version of NumPy has removed a name that the code uses",
        "Use the new name, such as np.inf, np.nan, np.float64, np.prod or np.trapezoid. If the "
        "line is in a library, upgrade that library, or install numpy<2.",
        "was removed in the NumPy {} release",
        *(f"module 'numpy' has no attribute '{n}'" for n in (*_NUMPY_2.split(), "trapz", "in1d")),
    ),
    *(
        _removed(
            f"Pillow 10 removed Image.{old}",
            f"Write Image.{new}. If the line is in a library, upgrade it, or install pillow<10.",
            f"module 'PIL.Image' has no attribute '{old}'",
        )
        for old, new in _PILLOW_10.items()
    ),
    _removed(
        "Pillow 10 removed getsize and textsize",
        "Use font.getbbox or draw.textbbox, or install pillow<10.",
        "Font' object has no attribute 'getsize'",
        "'ImageDraw' object has no attribute 'textsize'",
    ),
    _removed(
        "torch 2.0 removed torch._six",
        "Import these names from Python itself: collections.abc, math.inf, str and int.",
        "No module named 'torch._six'",
        "from 'torch._six'",
        "module 'torch' has no attribute '_six'",
    ),
    _removed(
        "torch has removed a function that the code uses",
        "Use the replacement that the message names, or the one in torch.linalg or torch.fft.",
        "This function was deprecated since version ... and is now removed",
        *(f"module 'torch' has no attribute '{name}'" for name in ("rfft", "irfft", "gesv")),
    ),
    _removed(
        "the code misreads torchvision's version, and imports a helper of torchvision 0.6",
        "Delete the test of float(torchvision.__version__[:3]) and its branch, usually in "
        "util/misc.py. It reads 0.10 and later as 0.1 or 0.2.",
        "cannot import name '_new_empty_tensor'",
        "cannot import name '_NewEmptyTensorOp'",
    ),
    _removed(
        "torchvision has removed a module or a name that the code imports",
        "Import from torchvision.transforms.functional or torch.hub instead, and use weights "
        "enums in place of model_urls. If the line is in a library, upgrade that library.",
        "No module named 'torchvision.transforms.functional_tensor'",
        "No module named 'torchvision.models.utils'",
        "cannot import name 'model_urls' from 'torchvision",
    ),
    _removed(
        "Python 3.10 moved the abstract classes of collections",
        "Import them from collections.abc.",
        *(
            wording.format(name)
            for name in ("Iterable", "Mapping", "MutableMapping", "Sequence", "Callable")
            for wording in (
                "module 'collections' has no attribute '{}'",
                "cannot import name '{}' from 'collections'",
            )
        ),
    ),
    _installed(
        "the code imports a name that this version of the library does not have",
        "Install the version that the code was written for, or update the import.",
        *(f"cannot import name '...' from '{name}" for name in ("torch", "numpy", "PIL")),
    ),
    _installed(
        "a compiled package was built for another version of NumPy",
        "Reinstall that package (often pycocotools, OpenCV or torch), or install numpy<2.",
        "size changed, may indicate binary incompatibility. Expected",
        "numpy.core.multiarray failed to import",
        "RuntimeError: Numpy is not available",
    ),
    _installed(
        "this torch cannot use a GPU",
        "Install a CUDA build of torch that your driver supports, or set the device to cpu "
        "(MODEL.DEVICE in Detectron2).",
        "Torch not compiled with CUDA enabled",
        "Found no NVIDIA driver on your system",
        "Invalid CUDA 'device=",
    ),
    _installed(
        "mmcv is missing its compiled operators, or does not match MMDetection",
        "Uninstall every mmcv package, and mim install the version that your MMDetection needs: "
        '"mmcv>=2.0.0,<2.2.0" for 3.3, and mmcv-full for 2.x.',
        "No module named 'mmcv._ext'",
        "No module named 'mmcv.runner'",
        "cannot import name 'Config' from 'mmcv'",
        "is used but incompatible. Please install mm",
        "ConvWS is already registered in conv layer",
    ),
    _installed(
        "the project's C++ or CUDA extension is not built",
        "Compile it in this environment, with CUDA_HOME set: pip install --no-build-isolation -e . "
        "or, for deformable attention, make.sh in the ops folder.",
        "cannot import name '_C' from",
        "No module named 'MultiScaleDeformableAttention'",
        "Cannot import 'detrex._C'",
        "name '_C' is not defined",
    ),
    Signature(
        ["unrecognized arguments: --local-rank"],
        Cause(
            "library-bug",
            "since torch 2.0 the launcher passes --local-rank, and the script knows --local_rank",
            help="Start it with torchrun, and read the LOCAL_RANK environment variable.",
        ),
        is_printed=True,
    ),
]
