"""What `forked` imports once. Importing starts no thread and opens no connection."""

import gc
from importlib import import_module

from tokenloom.cli import main

main._quiet_libraries()
gc.disable()  # All that the imports make stays.
for module in (
    "tokenloom.cli.roles",
    "tokenloom.cli.serve",
    "tokenloom.runtime.queue.redis",
    "tokenloom_gateway.app",
    "tokenloom_tokenizer.service",
    "tokenloom_model.serving.worker",
    "tokenloom_model.startup",
    "tests.support.forked",
):
    import_module(module)
gc.freeze()  # A collection in a fork would copy every page that it visits.
gc.enable()
