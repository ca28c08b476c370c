from jaxtrain.config.option_schema import OptionFile


class ProbeOptions(OptionFile):
    task = "classification"

    probe_updates: int
    probe_rate: float = 0.01

    def to_settings(self):
        optimizer = {"lr": self.probe_rate, "schedule": "constant", "warmup_fraction": 0}
        run = {"steps": self.probe_updates, "batch_size": 16, "figures": (), "log_every": 1}
        return run | {"model": {"name": "linear_probe"}, "optimizer": optimizer}

    def notes(self):
        return ()
