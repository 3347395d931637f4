"""Core ML shape layers in and out. Needs the `coreml` extra."""

from .formats.files import needing_extra

with needing_extra("coreml", "coremltools"):
    from .formats.coreml_export import export
    from .formats.coreml_import import from_layer, load

__all__ = ["export", "from_layer", "load"]
