"""Makes a real worker slow, and deadly prompts for it. Nothing in the product knows of this."""

import os
import signal
import time

KILLS = [301, 302, 303]
HANGS = [304, 305, 306]


def sabotage(pace, hangs):
    """Each token takes at least `pace` seconds, so that a fault can land in mid-answer."""
    from tokenloom_model.scheduling.scheduler import Scheduler

    commit = Scheduler.commit

    def sabotaged(self, plan, readings):
        prompts = [row.prompt.tokens for row, _ in plan.owners]
        if KILLS in prompts:
            os.kill(os.getpid(), signal.SIGKILL)
        if hangs and HANGS in prompts:
            # As inside a kernel, where Python's signal handlers do not get to run.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
            os.write(2, b"Hanging\n")
            time.sleep(600)
        if any(map(any, prompts)):  # Warming up is all zeros.
            time.sleep(pace * (1 + max(reading.accepted for reading in readings)))
        return commit(self, plan, readings)

    Scheduler.commit = sabotaged
