"""Hopsack: a schedule-based tensor compiler for NVIDIA Hopper."""
