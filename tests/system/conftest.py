from tests.support.fixtures import bucket, cloud, index, serve, webhook

__all__ = ["bucket", "cloud", "index", "serve", "webhook"]
