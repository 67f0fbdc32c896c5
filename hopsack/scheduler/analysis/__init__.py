"""Questions about stages that several families of kernels ask."""
