"""A state as a JSON header and named tensors. docs/formats.md describes each format."""

from limpet.penalty.formats.encoding import Saved, decode, encode

__all__ = ["Saved", "decode", "encode"]
