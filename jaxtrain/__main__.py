"""`python -m jaxtrain COMMAND`: the same as `jaxtrain COMMAND`."""

from jaxtrain import commands

if __name__ == "__main__":
    commands.run_process()
