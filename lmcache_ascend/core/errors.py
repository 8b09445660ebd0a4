"""The error that switches caching off and leaves the engine serving."""


class CachingOff(Exception):
    """This engine cannot cache. The message gives the cause and, if there is one, the cure."""
