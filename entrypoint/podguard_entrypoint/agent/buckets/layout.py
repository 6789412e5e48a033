"""Where a run's folder in a bucket has what a pod writes besides results and their manifests.

.podguard/report.json
.podguard/attempt-N/output.log     what setup and the job printed
.podguard/attempt-N/output.frames  the same with its streams apart, for `podguard logs`
.podguard/attempt-N/receipt.json   how the job ended; written once all else is verified
"""

FORMAT = 1


def report(run: str) -> str:
    return f"{run}/.podguard/report.json"


def log(run: str, attempt: int) -> str:
    return f"{run}/.podguard/attempt-{attempt}/output.log"


def frames(run: str, attempt: int) -> str:
    return f"{run}/.podguard/attempt-{attempt}/output.frames"


def receipt(run: str, attempt: int) -> str:
    return f"{run}/.podguard/attempt-{attempt}/receipt.json"
