"""The families of kernels. Each implements `family.Family`, may use `common`, and imports no other family."""
