"""The error that sends an operator to the host core."""


class RefusalError(Exception):
    """Operators cannot be compiled for the NPU, or came out wrong. The message says why."""
