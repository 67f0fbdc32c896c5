"""Describes a caller's arrays, and gives the launch symbols their values from them."""
