from tests.support.fixtures import cloud, serve, webhook

__all__ = ["cloud", "serve", "webhook"]
