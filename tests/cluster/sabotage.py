"""`python -m tests.cluster.sabotage FAULT FLAGS`: jaxtrain.main, with a fault at a set moment.

FAULT is `none` or ACTION@MOMENT. An action is a signal's name or `raise`. A moment is `start`,
`step=N`, or `save=N`, when the arrays are written and not yet sealed.
"""

import os
import signal
import sys

if __name__ == "__main__":
    from jaxtrain import commands
    from jaxtrain.training import claim, monitor, run, saving

    fault, *flags = sys.argv[1:]
    name, _, moment = fault.partition("@")
    plan, follow, seal = run.Plan, monitor.Monitor.follow, saving.seal

    def strike(now):
        if now == moment:
            if name == "raise":
                raise RuntimeError("the planted fault")
            os.kill(os.getpid(), signal.Signals[name])

    def planning(*args):
        strike("start")
        return plan(*args)

    def following(self, step, *args, **kwargs):
        strike(f"step={step}")
        follow(self, step, *args, **kwargs)

    def sealing(folder, record):
        strike(f"save={record.step}")
        seal(folder, record)

    run.Plan, monitor.Monitor.follow, saving.seal = planning, following, sealing
    claim._VISIBLE_WITHIN_SECONDS = 1
    commands.run_process(["train", *flags])
