from tests.support.fixtures import (
    bucket,
    cloud,
    downloads,
    index,
    serve,
    two_clouds,
    warm_if_slow,
    warm_server,
    webhook,
)

__all__ = [
    "bucket",
    "cloud",
    "downloads",
    "index",
    "serve",
    "two_clouds",
    "warm_if_slow",
    "warm_server",
    "webhook",
]
