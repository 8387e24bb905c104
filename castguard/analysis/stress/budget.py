"""How much CPU work the stress test may take. Work is counted in FLOPs."""

# What each element and each node costs a CPU, beside the FLOPs of the heavy ops.
ELEMENT_WORK = 50
NODE_WORK = 10**6
# The stress test may take this share of the work of one run over the calibration data,
SHARE_OF_DATA = 0.5
# but no more than that of so many samples,
MOST_SAMPLES = 16
# and always this much, which is a few tenths of a second, shared by about so many stress inputs.
FREE_WORK = 10**10
USUAL_INPUTS = 16
# A run is stopped at this many times a sample's work.
RUNAWAY = 8
# Loading a node into the simulator takes as long as this many runs of it.
LOADING_RUNS = 8
# The simulator runs each case again, more slowly, and perhaps for a repair too.
RUNS_OF_A_CASE = 4
