"""Hopsack's version, which is stated only here. The package's metadata is made from it."""

VERSION = "0.2.0"
