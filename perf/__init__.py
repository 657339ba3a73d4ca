"""The benchmark: tracegym beside TRL, and the limits that have no peer. See docs/performance.md."""
