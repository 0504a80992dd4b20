"""What `forked` imports once. Importing starts no thread and opens no connection."""

from importlib import import_module

from tokenloom.cli import main

main._quiet_libraries()
for module in (
    "tokenloom.cli.roles",
    "tokenloom.cli.serve",
    "tokenloom.runtime.queue.redis",
    "tokenloom_gateway.app",
    "tokenloom_tokenizer.service",
    "tokenloom_model.serving.worker",
    "tests.support.forked",
):
    import_module(module)
