"""Exact sums on the hardware's integer units. torch is imported only if a device is named."""

from sumfit.core.exact import ExactSums
from sumfit.core.summary import Summary
from sumfit.devices.integers import IntegerSums
from sumfit.errors import SumfitError, quoted, require_extra


def uses_torch(device: str | None) -> bool:
    """On the CPU, SciPy is the faster. ``"cpu:0"`` asks for torch there all the same."""
    return device is not None and str(device) != "cpu"


def check_device(device: str) -> None:
    require_extra("torch", f"The device {quoted(device)}", "torch")
    import torch

    try:
        torch.zeros(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise SumfitError(
            f"The device {quoted(device)} cannot be used: {reason}. Leave it out to use the CPU."
        ) from None


def placed(summary: Summary, device: str | None) -> Summary:
    """The same summary, computed the fastest way on that device. Only exact sums have a choice."""
    if not isinstance(summary, ExactSums):
        return summary
    wanted, present = (
        str(device) if uses_torch(device) else None,
        getattr(summary.settled, "device", None),
    )
    if wanted is None and type(summary) is not IntegerSums:
        return IntegerSums(**vars(summary.on_host() if present else summary))
    if wanted is None or wanted == present:
        return summary
    check_device(wanted)
    from sumfit.devices.sums import DeviceSums

    return DeviceSums.of(summary, wanted)
