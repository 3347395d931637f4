"""Fast paths: other ways to compute some operations, which are quicker on one platform.

Each gives the results of the plain operations that it replaces. `choice.py` finds them in a
program, and `docs/performance.md` lists the rules and what they gain.
"""
