"""Load data files into validated, deduplicated and disjoint splits of examples."""
