"""The part of podguard that runs inside other people's images.

It needs Python 3.8 and the standard library, nothing else. The `podguard-entrypoint` command is
its only public interface; every module here is private and may change in any release.
"""

__version__ = "0.1.0"
__all__: "list[str]" = []
