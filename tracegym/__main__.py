"""`python -m tracegym`."""

from tracegym.app.cli import main

main()
