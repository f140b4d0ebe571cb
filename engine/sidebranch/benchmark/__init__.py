"""The commands `check` and `bench`: workloads, baselines, tolerances, timing and the hardware's ceilings."""
