"""The logic of `plan`, `compare`, `evaluate`, `predict`, `audit` and `forget`."""
