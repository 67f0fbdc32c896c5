"""Arrays, launch checks, and the two devices: the GPU and the simulator."""
