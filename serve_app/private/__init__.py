"""Every use of a library's private parts, in one module for each library.

Each of those is held to a minor release, and tests/private fails plainly when one changes.
Ray's are in `serving/ray_private.py`, since only that package may import it.
"""
