"""Common ways round operators that have no integer form."""

from collections.abc import Iterable

_ADVICE = {
    "conv3d": "Sum one Conv2d for each depth of the kernel, or fold the depth into the channels.",
    "conv_transpose3d upsample_trilinear3d upsample_nearest3d": (
        "Fold the depth into the batch and use the 2D layer, then treat the depth the same way."
    ),
    "conv1d conv2d conv_transpose1d conv_transpose2d": (
        "For computed weights, use F.unfold and a matmul."
    ),
    "grid_sampler grid_sampler_2d affine_grid_generator": (
        "For a fixed grid, use F.interpolate or index with constants."
    ),
    "max_unpool2d max_unpool3d max_pool2d_with_indices max_pool1d_with_indices": (
        "In place of pooling indices, upsample with F.interpolate and keep the places that equal "
        "the upsampled pool."
    ),
    "prod cumprod": "For positive values, use x.log().sum(dim).exp(), or cumsum in place of sum.",
    "pow float_power": "For a positive base, write a ** b as (b * a.log()).exp().",
    "remainder fmod": "Write a % b as a - (a / b).floor() * b.",
    "cummax cummin": "Pad the start of the axis, and use a max pool as long as the axis.",
    "scatter_add scatter_reduce scatter index_add index_put index_reduce bincount histc": (
        "To add at many indices, multiply by a one-hot matrix: F.one_hot(i, n).float().T @ values."
    ),
    "index masked_select masked_scatter": "Keep the shape, and use torch.where with the mask.",
    "searchsorted bucketize": "Count the edges below each value: (x[..., None] > edges).sum(-1).",
    "kthvalue median mode": "Use sort, and take the place that you need.",
    "linalg_inv linalg_inv_ex linalg_solve linalg_pinv": (
        "Invert a constant matrix in __init__, and multiply by the result."
    ),
    "torchvision::nms": "Use mcu_core.nms, which gives a fixed number of boxes.",
    "torchvision::roi_align torchvision::deform_conv2d": (
        "Run this step in your firmware, and compile the layers on each side as two models."
    ),
}

_BY_NAME = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


def advice_for(operators: Iterable[str]) -> str:
    """Sentences to append to a message, each with a space before it."""
    known = (name for name in dict.fromkeys(operators) if name in _BY_NAME)
    return "".join(f" {name}: {_BY_NAME[name]}" for name in known)
