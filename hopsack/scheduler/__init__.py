"""Schedules, their primitives, and the automatic schedulers written with them."""
