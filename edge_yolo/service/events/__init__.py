"""The event store: a folder with an SQLite file of events and totals, and their snapshots and clips."""
