"""Error messages about tensors on different devices."""

from detsan.crashlogs.signatures.signature import Cause, Signature


def _mismatch(message: str, fix: str, *wordings: str) -> Signature:
    return Signature(list(wordings), Cause("device-mismatch", message, proves=True, help=fix))


SIGNATURES = [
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
