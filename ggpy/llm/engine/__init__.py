"""Running sequences: the model runner, sampling, rollback and saving."""
