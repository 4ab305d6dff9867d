"""The built-in workloads. `trainmark/suites/workloads.toml` names them."""
