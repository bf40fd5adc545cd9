"""Kernel errors. This package can't import `flawline.errors`, so callers convert them to `FlawlineError`."""


class KernelError(RuntimeError):
    """A kernel can't be compiled, loaded or launched."""


class UnsupportedShapeError(KernelError):
    """No kernel supports a layer of this shape."""
