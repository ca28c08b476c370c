"""What surrounds single runs, for any task: folds, ensembles, the noise test and their files."""
