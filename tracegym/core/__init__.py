"""What every other package builds on: the nouns, the Protocols of plugins, and the registry that finds them.

Start at `trajectory` for the data, `protocols` and `benchmark` for what a plugin must do, and `episode` for
how a run is recorded. It imports nothing else of tracegym, and no torch.
"""

#: The modules that other packages may import.
__all__ = [
    "answering",
    "benchmark",
    "chat",
    "checkpoint",
    "episode",
    "errors",
    "formats",
    "groups",
    "hashing",
    "hooks",
    "judging",
    "malformed",
    "message",
    "noun",
    "overlap",
    "prompts",
    "protocols",
    "readers",
    "registry",
    "rewards",
    "settings",
    "specs",
    "splits",
    "stored",
    "system",
    "teachers",
    "trajectory",
    "verdicts",
    "verifiers",
    "wire",
]
