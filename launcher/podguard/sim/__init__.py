"""A local RunPod and Vast.ai, for rehearsing jobs and testing without a GPU or an account.

Its pods are real processes that run the real start command, on a card that is put under them from
outside. It is modelled on the providers' behaviour and has rules and tables of its own, so that
it can disagree with the rest of podguard. Nothing outside this package knows how it works.
"""
