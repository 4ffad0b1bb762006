"""One module for each op or pattern, from a span to its launches. They need no device, and may
import `kernels` and `runtime`."""
