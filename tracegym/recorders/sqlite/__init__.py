"""The SQLite store. Start at `store`: its `Store` has a method for all that can be done to one.

A write opens a transaction on the store's `Database` and changes one trajectory's `Rows`. If the file is
locked, the event waits in the `backlog`. `reader` lists and reads, and `schema` has the tables.
"""
