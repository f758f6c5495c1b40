"""Speed benchmarks, each compared with a baseline or a limit. Run them with `make bench`."""
