"""The families of kernels. Each schedules the segments that it accepts."""
