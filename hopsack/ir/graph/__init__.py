"""The fusion graph: its nodes, the tensors and operations that build it, and its printer."""
