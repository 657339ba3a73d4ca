"""The operating system as tracegym uses it: files, locks, threads, processes and the terminal."""
