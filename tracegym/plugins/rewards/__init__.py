"""The built-in rewards. `tracegym.plugins` registers them, and `core.rewards` has their default weights."""
