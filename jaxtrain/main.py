"""`python -m jaxtrain.main --config=RECIPE`: the same as `jaxtrain train`."""

import sys

from jaxtrain import commands

if __name__ == "__main__":
    commands.run_process(["train", *sys.argv[1:]])
