"""The promotion policy, the gate, the final evaluation, publishing and rollback."""
