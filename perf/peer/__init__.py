"""TRL, set up for the same work as tracegym. Nothing here loads tracegym's sampler or trainers."""
