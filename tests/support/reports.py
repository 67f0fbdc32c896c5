"""Reads the report of the `torch.compile` backend."""


def left(report):
    """The operations that stayed with PyTorch."""
    return {operation for operation, _ in left_and_why(report)}


def left_and_why(report):
    return {(entry.operation, entry.reason) for entry in report.entries if entry.fusion is None}
