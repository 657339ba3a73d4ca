"""Nouns, Protocols, the plugin registry and the episode runner. Imports nothing else of tracegym."""
