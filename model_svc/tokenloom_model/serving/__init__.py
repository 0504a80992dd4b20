"""The edge of the worker: the queue, the gateways, and the thread that steps the engine."""
