"""The processes of one replica, each of which holds a shard of the model.

Rank 0 is the replica itself. It schedules and samples, and has the others make the same calls.
"""
