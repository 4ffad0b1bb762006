"""One model as a row of stages, each in a Ray worker with its own weights and states."""
