"""A state as a JSON header and named tensors. docs/formats.md describes each format."""

from limpet.penalty.formats.encoding import HEADER_KEY, Saved, decode, encode

__all__ = ["HEADER_KEY", "Saved", "decode", "encode"]
