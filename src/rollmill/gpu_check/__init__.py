"""`make gpu-check`: the engines and trainers on this machine's GPU, against its CPU."""
