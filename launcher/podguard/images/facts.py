"""Puts together what is known of an image, going from the cheapest source to the dearest."""

from __future__ import annotations

import os
import re
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from podguard_entrypoint import versions
from podguard_entrypoint.gate.facts import Build
from podguard_entrypoint.versions import Version

from ..system import engine, trace
from . import guess, known_builds
from .guess import Contents, contents_of
from .image import Image, NoSuchImageError, Reference, UnreadableImageError
from .registry import Registry

_TIMEOUT = 8


@dataclass(frozen=True)
class ImageFacts:
    name: str
    key: str
    """What to remember its build by: its digest or, where that is unknown, its name."""
    build: Build = field(default_factory=Build)
    basis: str = "guessed"
    source: str | None = None
    """Where `build` came from; None if nothing is known."""
    required_cuda: Version = ()
    cpu: str | None = None
    download_bytes: int | None = None
    private: bool = False
    command: tuple[tuple[str, ...], tuple[str, ...]] | None = None
    """Its ENTRYPOINT and CMD."""
    warnings: tuple[str, ...] = ()
    contents: Contents = field(default_factory=Contents)


def learn(
    name: str,
    *,
    cpu: str = "x86_64",
    deep: bool = False,
    try_engine: bool = False,
    registry_url: str | None = None,
) -> ImageFacts:
    """Find out what an image holds.

    Raises only if the image is known not to exist, or cannot be read although `deep` is set.
    """
    reference = Reference.parse(name)
    registry = Registry(reference, registry_url)
    try:
        image = (try_engine and _from_engine(name)) or _in_time(registry, cpu)
    except UnreadableImageError as error:
        if deep or isinstance(error, NoSuchImageError):
            raise
        return _without_image(name, reference, str(error))
    entrypoint, command = (tuple(image.config.get(key) or ()) for key in ("Entrypoint", "Cmd"))
    facts = ImageFacts(
        name,
        image.digest,
        required_cuda=_required_cuda(image.env),
        cpu=image.cpu,
        download_bytes=image.download_bytes,
        private=registry.needed_login,
        command=(entrypoint, command),
        contents=contents_of(reference, image),
    )
    if read := read_build(image, deep=deep):
        return replace(facts, build=read[0], basis="read", source=read[1])
    build, source = _guess(reference, image) or (Build(), None)
    return replace(facts, build=build, source=source)


def read_build(image: Image, *, deep: bool) -> tuple[Build, str] | None:
    if known := known_builds.recall(image.digest):
        return known
    stamp = known_builds.read_label(image)
    if stamp and stamp.current:
        return stamp.build, "its podguard label"
    if not deep:
        return None
    from . import layers

    build = layers.read_build(image)
    known_builds.remember(image.digest, build, "its layers")
    return build, "its layers"


def _guess(reference: Reference, image: Image) -> tuple[Build, str] | None:
    stamp = known_builds.read_label(image)
    if stamp is None:
        return guess.guess_build(reference, image)
    ours = max((n for n, step in enumerate(image.history) if known_builds.LABEL in step), default=0)
    later = guess.from_history(image.history[ours + 1 :], f"linux-{image.cpu}")
    if later is None:
        return stamp.build, "the podguard label of its base image"
    return (later, "its history") if later.torch else None


def _without_image(name: str, reference: Reference, problem: str) -> ImageFacts:
    earlier = known_builds.recall(name)
    guessed = (earlier[0], "an earlier pod of this name") if earlier else None
    build, source = guessed or guess.guess_build(reference, None) or (Build(), None)
    return ImageFacts(
        name,
        key=name,
        build=build,
        source=source,
        required_cuda=guess.toolkit_of_tag(reference.tag or ""),
        warnings=(f"The image could not be read: {problem}.",),
        contents=contents_of(reference, None),
    )


def _from_engine(name: str) -> Image | None:
    with trace.passing_over(engine.NoEngineError):
        if host := engine.address(engine.chosen(os.environ)):
            from . import local

            return local.find(engine.connect(host), name)
    return None


def _in_time(registry: Registry, cpu: str) -> Image:
    """Read an image from its registry, within a deadline.

    Time-outs on sockets bound neither a name look-up nor an answer that trickles.
    """
    answer: Future[Image] = Future()

    def ask() -> None:
        try:
            answer.set_result(registry.image(cpu))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=trace.carried(ask), daemon=True).start()
    try:
        return answer.result(_TIMEOUT)
    except TimeoutError:
        raise UnreadableImageError(f"its registry did not answer in {_TIMEOUT} s") from None


def _required_cuda(env: dict[str, str]) -> Version:
    """Return the driver level that satisfies NVIDIA's container hook on any brand of card."""
    if env.get("NVIDIA_DISABLE_REQUIRE", "").lower() in ("1", "t", "true"):
        return ()
    floors: list[Version] = [()]
    for name, value in env.items():
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK"):
            plain = (re.fullmatch(r"cuda>=([\d.]+)", option) for option in value.split())
            floors.append(min((versions.parse(m[1])[:2] for m in plain if m), default=()))
    return max(floors)
