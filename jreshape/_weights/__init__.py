"""`WeightMap`: rules that pair a checkpoint's keys with a model's, around plans."""
