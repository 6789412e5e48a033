"""A provider's refusals, each named for what the caller should conclude."""

from podguard_entrypoint.errors import PodguardError
from podguard_entrypoint.gate.report import EXIT_CODES

from ..exit_codes import EXIT_PROVIDER


class ProviderError(PodguardError):
    exit_code = EXIT_PROVIDER


class RefusedError(ProviderError):
    """The key, its scopes or the balance. No other offer will do better."""


class OutageError(ProviderError):
    """No usable answer came, and the request had no effect or may safely be repeated."""


class RateLimitedError(OutageError):
    """The provider did nothing, so that even a create may be sent again."""


class UnclearCreateError(ProviderError):
    """The pod may exist or not. Look for its name; never send the request again."""


class NoCapacityError(ProviderError):
    """This offer cannot be had. Try the next."""


class DeclinedError(ProviderError):
    """Perhaps this offer, perhaps the request or the key. Only trying the others can tell."""

    def __init__(self, message: str, *, may_be_the_key: bool = False) -> None:
        super().__init__(message)
        self.may_be_the_key = may_be_the_key


class NotNowError(ProviderError):
    """The pod's state or its host does not allow a stop or a start at the moment."""


class BadRequestError(ProviderError):
    """The request itself is wrong, and would be for any offer."""

    exit_code = EXIT_CODES["config"]


class BadImageError(BadRequestError):
    exit_code = EXIT_CODES["image"]


class BadHostError(RefusedError):
    """One of the user's own machines cannot be used as it is, which only they can change."""
