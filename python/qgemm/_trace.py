from qgemm._core.trace import Call, active, kernel, state

__all__ = ["Call", "active", "kernel", "state"]
